"""The declarations of CUDA's and HIP's calls, compiled against the vendors' headers where those are installed."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("vendor", "usual_path", "header"),
    [("CUDA", "/usr/local/cuda", "cuda.h"), ("ROCM", "/opt/rocm", "hip/hip_runtime_api.h")],
)
def test_declarations_match_the_header(vendor, usual_path, header):
    folder = Path(os.environ.get(f"{vendor}_PATH", usual_path)) / "include"
    if not (folder / header).exists() or not shutil.which("c++"):
        pytest.skip(f"needs c++, and {header} under {vendor}_PATH")
    includes = [f"-I{ROOT / 'src'}", f"-I{ROOT / 'include'}", f"-isystem{folder}"]
    source = ROOT / "tests/support/driver_abi.cpp"
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-DCHECK_{vendor}", *includes, source]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
