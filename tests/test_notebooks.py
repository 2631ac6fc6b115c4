import pathlib

import nbclient
import nbformat
import pytest

ROOT = pathlib.Path(__file__).parents[1]
SHOWS = {"first_run": "image/png", "belief_entropy": "text/html", "kernels": "image/png", "memory_banks": "image/png"}


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_at_its_small_size(path, tmp_path, monkeypatch):
    nbformat.validate(notebook := nbformat.read(path, 4))
    assert not any(cell.get("outputs") for cell in notebook.cells)
    notebook.cells[1].source = notebook.cells[1].source.replace("SMALL = False", "SMALL = True")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    nbclient.execute(notebook, cwd=tmp_path, timeout=900)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any(SHOWS[path.stem] in output.get("data", {}) for output in outputs)
