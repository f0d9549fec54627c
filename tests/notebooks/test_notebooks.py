"""The notebooks run on a CPU, and are saved with clean outputs. Their cells assert their own results."""

import json
import re

import pytest

from tests.notebooks.run import NOTEBOOKS, execute

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def kinds(notebook):
    """For each cell, the kinds of what it shows. Warnings depend on the machine, and do not count."""
    return [
        [sorted(x.get("data", ())) for x in cell.get("outputs", ()) if x.get("name") != "stderr"]
        for cell in notebook["cells"]
    ]


@each_notebook
def test_the_saved_outputs_come_from_one_clean_run(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert outputs and not any(x["output_type"] == "error" or x.get("name") == "stderr" for x in outputs)
    for output in outputs:
        output.get("data", {}).pop("image/png", None)
    assert not re.findall(r"/(?:home|root|tmp|Users|usr|var)/|site-packages", json.dumps(outputs))


@pytest.mark.slow
@each_notebook
def test_it_runs_and_shows_what_is_saved(path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert kinds(execute(path)) == kinds(json.loads(path.read_text()))
