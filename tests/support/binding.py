"""The Python package under test."""

import importlib
import os
import subprocess
import sys

import pytest


def import_package(build, folder):
    """That of the build, or with KEEPQUANT_TEST_INSTALLED the one that this Python already has."""
    pytest.importorskip("cffi")
    if not os.environ.get("KEEPQUANT_TEST_INSTALLED") and "keepquant" not in sys.modules:
        subprocess.run(["cmake", "--install", build, "--component", "python", "--prefix", folder], check=True)
        sys.path.insert(0, str(folder))
    return importlib.import_module("keepquant")
