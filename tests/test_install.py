"""What `cmake --install` gives works outside the checkout, under any prefix."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_the_program_runs_and_the_example_builds_with_pkg_config(build, tmp_path):
    prefix = tmp_path / "prefix"
    output("cmake", "--install", build, "--prefix", prefix)
    assert "cpu:scalar" in output(prefix / "bin/keepquant", "devices")

    (description,) = prefix.glob("**/keepquant.pc")
    environment = {**os.environ, "PKG_CONFIG_PATH": str(description.parent)}
    flags = shlex.split(output("pkg-config", "--cflags", "--libs", "keepquant", env=environment))
    shutil.copy(Path(__file__).parent.parent / "examples/matrix.c", tmp_path)
    output("cc", "matrix.c", *flags, "-o", "matrix", cwd=tmp_path)
    assert output(tmp_path / "matrix", "cpu") == output(build / "example_matrix", "cpu")
