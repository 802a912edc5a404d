"""Makes a Python environment with conda-forge's CPU build of PyTorch, in the folder that is named.

That is a download of about 200 MB. PyPI has only the CUDA build, of several GB.
"""

import asyncio
import os
import sys

import rattler

PACKAGES = ["python 3.11.*", "pip", "pytorch-cpu >=2.9", "nomkl"]


async def install(prefix: str) -> None:
    records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


asyncio.run(install(sys.argv[1]))
# The installer's threads can crash an interpreter that is shutting down.
os._exit(0)
