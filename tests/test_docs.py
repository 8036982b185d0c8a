"""How a page of the manual becomes a notebook, and gets its outputs back. `make docs` runs the pages."""

import base64

import pytest
from nbformat import v4

from docs import pages

PAGE = """text
```python
a
```

```text
old
```

![A curve](images/a.png)

between
<!-- untested: why -->
```python
b
```
```bash
c
```
<!-- warns: why -->
```python
d
```
prose

![Not an output](images/other.png)
"""


def test_only_python_blocks_that_are_not_marked_are_run():
    notebook = pages.to_notebook(PAGE)
    assert [cell.source for cell in notebook.cells if cell.cell_type == "code"] == ["a", "d"]
    assert notebook.metadata.source_map[1::2] == [1, 19]
    assert [cell.metadata.get("tags") for cell in notebook.cells[1::2]] == [None, ["warns"]]


def test_the_stored_outputs_give_way_to_the_live_ones():
    prose = "".join(cell.source for cell in pages.to_notebook(PAGE).cells if cell.cell_type == "markdown")
    assert "old" not in prose and "images/a.png" not in prose
    assert "```python\nb\n```" in prose and "images/other.png" in prose


def test_a_run_rewrites_the_stored_outputs_alone(tmp_path):
    notebook = pages.to_notebook(PAGE)
    notebook.cells[1].outputs = [
        v4.new_output("stream", text="new \\1  \n"),
        v4.new_output("display_data", {"image/png": base64.b64encode(b"picture").decode()}),
    ]
    notebook.cells[3].outputs = [v4.new_output("stream", text="not stored\n")]
    page, pictures = pages.with_outputs(PAGE, notebook, tmp_path)
    assert page == PAGE.replace("old", "new \\1")
    assert pictures == {tmp_path / "images/a.png": b"picture"}


def test_a_stored_output_that_the_block_does_not_make_is_refused(tmp_path):
    with pytest.raises(ValueError, match="line 2 is followed by an output that it does not make"):
        pages.with_outputs(PAGE, pages.to_notebook(PAGE), tmp_path)
