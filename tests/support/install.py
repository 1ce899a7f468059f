"""Installing a build, and importing its Python package."""

import importlib
import os
import re
import subprocess
import sys

import pytest


def skip_if_sanitized(build, reason):
    if re.search(r"^CMAKE_C_FLAGS:.*-fsanitize", (build / "CMakeCache.txt").read_text(), re.MULTILINE):
        pytest.skip(reason)


def install(build, prefix, *flags):
    skip_if_sanitized(build, "a sanitized library loads only in a sanitized program")
    subprocess.run(["cmake", "--install", build, "--prefix", prefix, *flags], check=True)


def import_package(build, folder):
    """That of the build, or with KEEPQUANT_TEST_INSTALLED the one that this Python already has."""
    pytest.importorskip("cffi")
    if not os.environ.get("KEEPQUANT_TEST_INSTALLED") and "keepquant" not in sys.modules:
        install(build, folder, "--component", "python")
        sys.path.insert(0, str(folder))
    return importlib.import_module("keepquant")
