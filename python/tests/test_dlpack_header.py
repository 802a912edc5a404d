"""The project's three DLPack layouts, against the official header that PyTorch ships."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import coaster
from support import REPOSITORY

OUR_HEADERS = {
    "python/src/dlpack_abi.h": ["-DWITH_UNVERSIONED"],
    "c-tests/support/dlpack_abi.h": [],
}


@pytest.fixture
def official(torch):
    """PyPI's build keeps its headers in the package, and conda-forge's in the environment."""
    headers = [Path(folder, "include/ATen/dlpack.h") for folder in (Path(torch.__file__).parent, sys.prefix)]
    return next(header for header in headers if header.exists())


@pytest.fixture
def read_through(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    package, program = Path(coaster.__file__).parent, tmp_path / "layout"

    def read(header, constants, options=()):
        shown = ",".join(f"SHOW({name})" for name in constants)
        command = ["cc", f'-DHEADER="{header}"', f"-DCONSTANTS={shown}", *options, f"-I{REPOSITORY}/include"]
        command += [Path(__file__).with_name("dlpack_layout.c"), package / "libcoaster.so.0"]
        subprocess.run([*command, f"-Wl,-rpath,{package}", "-o", program], check=True)
        lines = subprocess.run([program], check=True, capture_output=True, text=True).stdout.splitlines()
        return {name: int(value) for name, value in (line.split(" = ") for line in lines)}

    return read


@pytest.mark.parametrize("header", OUR_HEADERS)
def test_a_header_agrees_with_torchs(read_through, official, header):
    ours, options = REPOSITORY / header, OUR_HEADERS[header]
    constants = re.findall(r"\bkDL\w+", ours.read_text())
    assert read_through(ours, constants, options) == read_through(official, constants, options)


def test_the_librarys_export_reads_right_through_torchs_header(read_through, official):
    seen = read_through(official, ["kDLCPU", "kDLFloat"])
    expected = {
        "managed->version.major": 1,
        "managed->flags": 1,
        "(char *)view.data + view.byte_offset - (char *)bytes": 0,
        "view.device.device_type": seen["kDLCPU"],
        "view.device.device_id": 0,
        "view.ndim": 3,
        "view.dtype.code": seen["kDLFloat"],
        "view.dtype.bits": 64,
        "view.dtype.lanes": 1,
        "view.shape[1]": 6,
        "view.strides[1]": 7,
    }
    assert {name: seen[name] for name in expected} == expected
