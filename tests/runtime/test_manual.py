"""The code in the manual's pages on calling kernels runs, and its assertions hold."""

import re
import runpy
from pathlib import Path

import jax
import pytest


@pytest.mark.parametrize("page", ["frameworks", "handlers", "symmetric"])
def test_a_pages_examples(page, tmp_path):
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text()
    script = tmp_path / f"{page}.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    assert "assert" in script.read_text()
    with jax.default_device("cpu"):
        runpy.run_path(str(script))
