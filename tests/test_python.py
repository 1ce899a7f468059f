"""keepquant.Model gives the program's answers."""

import json

import pytest
from support.install import import_package
from support.program import HYBRID
from support.scripted import TOOLS, scripted_model

QUESTION = [{"role": "user", "content": "one é"}]


@pytest.fixture(scope="module")
def keepquant(build, tmp_path_factory):
    return import_package(build, tmp_path_factory.mktemp("package"))


@pytest.fixture(scope="module")
def model(keepquant, program):
    return keepquant.Model(program.synth(HYBRID), keepquant.Device("cpu", threads=1), context=128)


@pytest.fixture(scope="module")
def scripted(keepquant, program):
    """Gives the parts of a script's answer."""
    model = keepquant.Model(scripted_model(program), keepquant.Device("cpu", threads=1), context=4096)
    return lambda script, variables=None, **options: list(
        model.chat(QUESTION, variables={"script": script, **(variables or {})}, temperature=0, **options)
    )


def joined(parts, kind="content"):
    return "".join(part.text for part in parts if part.kind == kind)


def test_answers_are_the_programs(keepquant, program, model):
    flags = ("-m", program.synth(HYBRID), "-p", "one é", "-t", 1, "-n", 12, "--temp", 1.5, "--top-k", 9, "--seed", 3)
    options = {"limit": 12, "temperature": 1.5, "top_k": 9, "seed": 3}
    assert "".join(model.generate("one é", **options)) + "\n" == program.output("run", *flags) != "\n"
    assert joined(model.chat(QUESTION, **options)) + "\n" == program.output("chat", *flags) != "\n"
    assert program.output("--version") == f"keepquant {keepquant.__version__}\n"


def test_the_seed_is_random_unless_given(model):
    assert len({"".join(model.generate("a", limit=12, temperature=5)) for _ in range(4)}) > 1


def test_the_sampling_keywords_are_the_headers(keepquant):
    fields = keepquant._library.ffi.typeof("kq_sampling").fields
    assert list(keepquant.Sampling.__annotations__) == [name for name, _ in fields]


def test_reasoning_tool_calls_and_stops(scripted):
    parts = scripted("think")
    assert (joined(parts, "reasoning"), joined(parts)) == ("Let me see é.", "It is noon.\x1b[2J")
    calls = [(part.name, json.loads(part.text)) for part in scripted("call", {"tools": TOOLS}) if part.name]
    assert calls == [("weather", {"city": "007", "days": 3}), ("weather", {})]
    assert joined(scripted("bird")) == "🦩"
    assert joined(scripted("endless", stop="a, l")) == joined(scripted("endless", stop=["x", "a, l"])) == "l"


def test_one_answer_at_a_time_and_an_abandoned_one_ends(keepquant, model):
    whole = list(model.generate("a", limit=20, seed=1))
    first = model.generate("a", limit=20, seed=1)
    assert next(first) == whole[0]
    with pytest.raises(keepquant.Error, match="sequence"):
        next(model.generate("b"))
    del first
    assert list(model.generate("a", limit=20, seed=1)) == whole


def test_a_full_context_is_a_warning(scripted):
    with pytest.warns(UserWarning, match="context of 4096 tokens is full") as caught:
        assert joined(scripted("endless")).startswith("la, la, ")
    assert caught[0].filename == __file__


def test_failures_name_their_cause(keepquant, model, tmp_path):
    for status, message, call in [
        ("KQ_ERROR_IO", "absent.gguf", lambda: keepquant.Model(tmp_path / "absent.gguf", "cpu")),
        ("KQ_ERROR_DEVICE", "abacus", lambda: keepquant.Device("abacus")),
        ("KQ_ERROR_CONTEXT", "128", lambda: list(model.generate("a 1 " * 200))),
    ]:
        with pytest.raises(keepquant.Error, match=message) as caught:
            call()
        assert caught.value.status == status
    with pytest.raises(ValueError, match="NUL"):
        keepquant.Model("a\0b", "cpu")
    with pytest.raises(TypeError, match="temprature.*temperature"):
        next(model.generate("a", temprature=1))
