import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def build():
    """The folder that holds the built programs."""
    return Path(os.environ.get("KEEPQUANT_BUILD", Path(__file__).parent.parent / "build")).resolve()


@pytest.fixture(scope="session")
def path_from():
    """Gives the path in an environment variable, or skips the test if it is not set."""
    return lambda variable: Path(os.environ.get(variable) or pytest.skip(f"{variable} is not set"))


@pytest.fixture(scope="module")
def program(build, tmp_path_factory):
    from support.program import Program  # here, because it needs gguf and not every test does

    return Program(build, tmp_path_factory.mktemp("program"))
