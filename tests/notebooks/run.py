"""Runs notebooks. `python -m tests.notebooks.run [PATH ...]` also saves their outputs."""

import pathlib
import sys

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted((pathlib.Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def execute(path):
    """The notebook with new outputs, from a kernel of this Python. A cell that raises is an error."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=1800, record_timing=False, coalesce_streams=True)
    client.execute(cwd=pathlib.Path(path).parent)
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        if "outputs" in cell:  # a progress bar leaves an empty one
            cell.outputs = [output for output in cell.outputs if output.get("data") != {"text/plain": ""}]
    return notebook


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        nbformat.write(execute(path), path)
