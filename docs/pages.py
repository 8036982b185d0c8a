"""Turn a Markdown page into a notebook, and write a run's outputs back into the page."""

import base64
import io
import re
from pathlib import Path

from nbformat import NotebookNode, v4
from PIL import Image

_PICTURE = re.compile(r"^!\[(?P<description>.*)\]\((?P<path>\S+\.png)\)$", re.MULTILINE)
_PRINTED = re.compile(r"^```text\n(?s:.*?)^```$", re.MULTILINE)
# A Python block that is not marked as untested, with the stored outputs that follow it.
_BLOCK = re.compile(
    r"^(?:<!-- untested:.*\n```python\n(?s:.*?)^```$"
    r"|(?P<warns><!-- warns:.*\n)?```python\n(?P<code>(?s:.*?))^```$"
    rf"(?P<stored>(?:\n+(?:{_PRINTED.pattern}|{_PICTURE.pattern}))*))",
    re.MULTILINE,
)


def _blocks(page: str) -> list[re.Match]:
    return [block for block in _BLOCK.finditer(page) if block["code"] is not None]


def to_notebook(page: str) -> NotebookNode:
    """Return the page as cells, less its stored outputs."""
    cells, lines, end = [], [], 0
    for block in _blocks(page):
        code = v4.new_code_cell(block["code"].rstrip())
        if block["warns"]:
            code.metadata["tags"] = ["warns"]
        if picture := _PICTURE.search(block["stored"]):
            code.metadata["mystnb"] = {"image": {"alt": picture["description"]}}
        cells += [v4.new_markdown_cell(page[end : block.start()]), code]
        lines += [page.count("\n", 0, end), page.count("\n", 0, block.start())]
        end = block.end()
    cells.append(v4.new_markdown_cell(page[end:]))
    lines.append(page.count("\n", 0, end))
    return v4.new_notebook(cells=cells, metadata={"source_map": lines})


def with_outputs(page: str, notebook: NotebookNode, folder: Path) -> tuple[str, dict[Path, bytes]]:
    """Return the page with what its run printed, and the run's pictures by the paths that the page gives them."""
    pieces, pictures, end = [], {}, 0
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for block, cell in zip(_blocks(page), cells, strict=True):
        printed = "".join(output.get("text", "") for output in cell.outputs).strip("\n")
        lines = ["```text", *(line.rstrip() for line in printed.splitlines()), "```"]
        figures = [output.data["image/png"] for output in cell.outputs if "data" in output]
        paths = [folder / picture["path"] for picture in _PICTURE.finditer(block["stored"])]
        if len(paths) > len(figures) or (_PRINTED.search(block["stored"]) and not printed):
            line = page.count("\n", 0, block.start()) + 1
            raise ValueError(f"The block at line {line} is followed by an output that it does not make.")
        pictures |= {path: base64.b64decode(figure) for path, figure in zip(paths, figures, strict=False)}
        text = "\n".join(lines).replace("\\", r"\\")
        pieces += [page[end : block.start("stored")], _PRINTED.sub(text, block["stored"])]
        end = block.end()
    return "".join(pieces) + page[end:], pictures


def shrunk(picture: str) -> str:
    """Return a base64 PNG in 256 colours, at about a third of its size."""
    image = Image.open(io.BytesIO(base64.b64decode(picture))).convert("RGB")
    file = io.BytesIO()
    image.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1).save(file, "png", optimize=True)
    return base64.b64encode(file.getvalue()).decode()
