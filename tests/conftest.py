import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def build():
    """The folder that holds the built programs."""
    return Path(os.environ.get("KEEPQUANT_BUILD", Path(__file__).parent.parent / "build")).resolve()
