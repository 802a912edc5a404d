"""Runs each Python block of docs/python.md by itself."""

import re

import pytest

from support import REPOSITORY, skip_without_cuda

BLOCKS = re.findall(r"^```python\n(.*?)^```", (REPOSITORY / "docs/python.md").read_text(), flags=re.M | re.S)


def test_every_block_checks_its_result():
    assert BLOCKS
    assert all("assert " in block for block in BLOCKS)


@pytest.mark.parametrize("block", BLOCKS, ids=range(len(BLOCKS)))
def test_block(block, request):
    for framework in "cuda", "opencl":
        if f'"{framework}"' in block:
            request.getfixturevalue(framework)
    if "import torch" in block:
        request.getfixturevalue("gpu")
        skip_without_cuda(pytest.importorskip("torch"))
    exec(block, {})
