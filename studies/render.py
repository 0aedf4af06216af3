"""Run studies at full size, and write their pages, with output and pictures, to docs/studies."""

import shutil
import sys
import tempfile
from pathlib import Path

import jupytext
from nbclient import NotebookClient
from nbconvert import MarkdownExporter
from nbformat.v4 import new_code_cell

HERE = Path(__file__).resolve().parent
PAGES = HERE.parent / "docs" / "studies"
NAMES = ("calibration", "drug_pairs", "doses", "gestures", "own_model", "images")
SETUP = """
%matplotlib inline
import warnings
def show(text, kind, *_):
    if kind is UserWarning:
        print("Warning:", text)
warnings.showwarning = show
"""


def render(name: str) -> None:
    notebook = jupytext.read(HERE / f"{name}.py")
    notebook.cells.insert(0, new_code_cell(SETUP))
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(
            notebook,
            kernel_name="python3",
            extra_arguments=["--log-level=ERROR"],
            resources={"metadata": {"path": folder}},
        ).execute()
    del notebook.cells[0]
    for cell in notebook.cells:  # progress bars are left out
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    page, made = MarkdownExporter().from_notebook_node(notebook, {"output_files_dir": name})
    shutil.rmtree(PAGES / name, ignore_errors=True)
    (PAGES / name).mkdir(parents=True)
    for path, content in made["outputs"].items():
        (PAGES / path).write_bytes(content)
    (PAGES / f"{name}.md").write_text(f"{page.rstrip()}\n\nThis page is the output of `studies/{name}.py`.\n", "utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        render(name)
