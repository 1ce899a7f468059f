"""Running the mutations takes too long for every change, but moved code must not leave them without a target."""

import runpy
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_each_mutation_has_one_place():
    mutations = runpy.run_path(str(ROOT / "tools/mutate.py"))["MUTATIONS"]
    places = {each.name: (ROOT / "src" / each.path).read_text().count(each.old) for each in mutations}
    assert len(places) >= 12
    assert places == dict.fromkeys(places, 1)
