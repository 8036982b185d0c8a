"""Run the manual's pages and notebooks, each in an empty folder, and build them as HTML in build/docs.

python -m docs.build                              # runs all of them
python -m docs.build docs/plots.md                # runs one; the others show their stored outputs
python -m docs.build docs/plots.md --store        # and rewrites its stored outputs
python -m docs.build --no-run
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat import NotebookNode
from sphinx.cmd.build import build_main
from traitlets.config import Config

from docs import pages

ROOT = Path(__file__).resolve().parents[1]
DOCS, SOURCE, HTML = ROOT / "docs", ROOT / "build/docs_source", ROOT / "build/docs"
EVERYTHING = [*sorted(ROOT.glob("examples/*.ipynb")), *sorted(DOCS.glob("*.md")), ROOT / "README.md"]

_SET_UP = """
import logging, matplotlib, pymc, warnings
warnings.formatwarning = lambda message, category, *_: f"{category.__name__}: {message}\\n"
logging.getLogger("pymc").setLevel(logging.ERROR)
matplotlib.rcParams["figure.dpi"] = 80
del logging, matplotlib, pymc, warnings
"""
_KERNEL = Config({"KernelManager": {"transport_encryption": "auto"}})
_AS_A_SCRIPT = "get_ipython().ast_node_interactivity = 'none'"
_ENVIRONMENT = {"MPLBACKEND": "module://matplotlib_inline.backend_inline", "OMP_NUM_THREADS": "1"}


def run(notebook: NotebookNode, *, as_a_script: bool) -> None:
    """Fill in the notebook's outputs. Raise a ValueError if a cell warns and is not tagged "warns"."""
    notebook.cells.insert(0, nbformat.v4.new_code_cell(_SET_UP + _AS_A_SCRIPT * as_a_script))
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(
            notebook, timeout=900, record_timing=False, coalesce_streams=True, config=_KERNEL
        )
        client.execute(cwd=folder, env=os.environ | _ENVIRONMENT)
    del notebook.cells[0]
    notebook.metadata.pop("widgets", None)
    for count, cell in enumerate((cell for cell in notebook.cells if cell.cell_type == "code"), 1):
        cell.execution_count = count
        cell.outputs = [output for output in cell.outputs if not _is_progress_bar(output)]
        for output in cell.outputs:
            if output.get("name") == "stderr":
                if "warns" not in cell.metadata.get("tags", []):
                    raise ValueError(f"This block warns:\n{cell.source}\n\n{output.text}")
                output.name = "stdout"
            if "execution_count" in output:
                output.execution_count = count
            if "image/png" in output.get("data", {}):
                output.data["image/png"] = pages.shrunk(output.data["image/png"])


def _is_progress_bar(output: NotebookNode) -> bool:
    return output.output_type == "display_data" and "image/png" not in output.data


def refreshed(path: Path, *, store: bool) -> NotebookNode:
    """Return the page or notebook as run. With `store`, keep its outputs in the repository."""
    text = path.read_text(encoding="utf-8")
    notebook = pages.to_notebook(text) if path.suffix == ".md" else nbformat.reads(text, as_version=4)
    if any(cell.cell_type == "code" for cell in notebook.cells):
        run(notebook, as_a_script=path.suffix == ".md")
    if path.suffix == ".md":
        # The page is read again, so that prose which was edited during the run is kept.
        text, pictures = pages.with_outputs(path.read_text(encoding="utf-8"), notebook, path.parent)
    else:
        text, pictures = nbformat.writes(notebook) + "\n", {}
    if store:
        for file, content in {path: text.encode(), **pictures}.items():
            file.write_bytes(content)
    return notebook


def build_html(notebooks: dict[Path, NotebookNode]) -> int:
    """Build from a copy of docs/ that holds the notebooks too, and return Sphinx's exit status."""
    shutil.rmtree(SOURCE, ignore_errors=True)
    shutil.copytree(DOCS / "images", SOURCE / "images")
    (SOURCE / "examples").mkdir()
    for path in EVERYTHING[:-1]:
        if path in notebooks:
            text = nbformat.writes(notebooks[path])
        elif path.suffix == ".md":
            cell = nbformat.v4.new_markdown_cell(path.read_text(encoding="utf-8"))
            text = nbformat.writes(nbformat.v4.new_notebook(cells=[cell], metadata={"source_map": [0]}))
        else:
            text = path.read_text(encoding="utf-8")
        copy = SOURCE / path.relative_to(DOCS if path.suffix == ".md" else ROOT)
        copy.write_text(text.replace("](../examples/", "](examples/").replace("](../docs/", "](../"), "utf-8")
    return build_main(
        ["--fail-on-warning", "--fresh-env", "--quiet", f"--conf-dir={DOCS}", str(SOURCE), str(HTML)]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "paths", nargs="*", type=Path, default=EVERYTHING, help="the pages and notebooks to run"
    )
    parser.add_argument(
        "--store", action="store_true", help="rewrite their stored pictures and printed output"
    )
    parser.add_argument("--no-run", action="store_true", help="build from the stored outputs alone")
    parser.add_argument("--no-html", action="store_true", help="only run")
    parser.add_argument("--jobs", type=int, default=2, help="how many run at a time")
    arguments = parser.parse_args()
    paths = [] if arguments.no_run else [path.resolve() for path in arguments.paths]
    if unknown := [str(path) for path in paths if path not in EVERYTHING]:
        parser.error(f"not in the manual: {', '.join(unknown)}")
    notebooks = {}

    def attempt(path: Path) -> None:
        started = time.monotonic()
        try:
            notebooks[path] = refreshed(path, store=arguments.store)
            print(f"{path.relative_to(ROOT)}: {time.monotonic() - started:.0f} s", flush=True)
        except (CellExecutionError, ValueError) as error:
            print(f"{path.relative_to(ROOT)} FAILED. {error}", flush=True)

    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(attempt, paths))
    status = 0 if arguments.no_html else build_html(notebooks)
    return status or int(len(notebooks) < len(set(paths)))


if __name__ == "__main__":
    sys.exit(main())
