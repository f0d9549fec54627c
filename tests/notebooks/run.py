"""Runs notebooks. `python -m tests.notebooks.run [PATH ...]` also saves their outputs."""

import pathlib
import sys

NOTEBOOKS = sorted((pathlib.Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def execute(path, save=False):
    """The notebook with new outputs, from a kernel of this Python. A cell that raises is an error."""
    import nbformat  # these two are in the dev extra alone
    from nbclient import NotebookClient

    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=1800, record_timing=False, coalesce_streams=True)
    client.execute(cwd=pathlib.Path(path).parent)
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        if "outputs" in cell:  # a progress bar leaves an empty one
            cell.outputs = [output for output in cell.outputs if output.get("data") != {"text/plain": ""}]
    if save:
        nbformat.write(notebook, path)
    return notebook


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        execute(path, save=True)
