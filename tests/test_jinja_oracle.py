"""Chat templates against Python's Jinja2. KEEPQUANT_TEMPLATES names a folder of published *.jinja files."""

import json
import random
import subprocess
from pathlib import Path

import pytest

pytest.importorskip("jinja2")
from support.jinja_oracle import renderings

DATA = Path(__file__).parent / "data/chat"
PROPERTIES = {
    "city": {"type": "string", "description": 'Where, as "Zürich"'},
    "days": {"type": "array", "description": "When", "items": {"type": "integer", "minimum": 0.5}},
    "unit": {"type": "string", "description": "How", "enum": ["C", "F"], "default": None},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<Looks> up", "parameters": SCHEMA}}]
ARGUMENTS = {"city": "北京\n'x'", "days": [1, 2.5], "exact": True, "more": {"a": None}}
CALL = {"id": "a12345678", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}


def message(role, content, **more):
    return {"role": role, "content": content, **more}


ASK = message("user", " Wie spät? 😀\n")
RESULT = message("tool", '{"degrees": 21}', tool_call_id=CALL["id"], name="weather")
CONVERSATIONS = [
    [ASK],
    [message("system", "Be brief.\n"), ASK, message("assistant", "<think>\nhm\n</think>\n\nNoon."), ASK],
    [ASK, message("assistant", "Noon.", reasoning_content="hm"), ASK, message("assistant", "One.")],
    [ASK, message("assistant", "", tool_calls=[CALL]), RESULT],
    [ASK, message("assistant", "So.", tool_calls=[CALL, CALL], reasoning_content="two"), RESULT, RESULT, ASK],
    [ASK, message("system", "late")],
    [message("system", "alone")],
]
SETTINGS = [
    {"tools": None, "add_generation_prompt": True},
    {"tools": None, "add_generation_prompt": False, "enable_thinking": True},
    {"tools": TOOLS, "add_generation_prompt": True, "enable_thinking": False},
]
CHATS = [
    {"messages": messages, "bos_token": "<s>", "eos_token": "</s>", "documents": None, **settings}
    for messages in CONVERSATIONS
    for settings in SETTINGS
]


@pytest.fixture
def compare(build, tmp_path):
    def run(sources, variable_sets):
        cases = [[source, *renderings(source, variable_sets)] for source in sources]
        (tmp_path / "cases.json").write_text(json.dumps({"variables": variable_sets, "cases": cases}))
        result = subprocess.run([build / "tests/test_jinja", tmp_path / "cases.json"], capture_output=True)
        assert result.returncode == 0, result.stdout.decode(errors="replace")
        return sum(text is not None for case in cases for text in case[1:])

    return run


def test_the_stored_results_are_jinja2s():
    stored = json.loads((DATA / "constructs.json").read_text())
    for source, *texts in stored["cases"]:
        assert renderings(source, stored["variables"]) == texts


def test_our_own_template(compare):
    assert compare([(DATA / "tools.jinja").read_text()], CHATS) == len(CHATS) - len(SETTINGS)


def test_random_white_space_around_tags(compare):
    pick = random.Random(1).choice

    def tag(opener, inside, closer, signs=("", "", "-", "+")):
        before = "".join(pick(["", " ", "\t", "\n", "\r\n", "x", "\u00a0"]) for _ in range(3))
        return f"{before}{opener}{pick(['', '', '-', '+'])} {inside} {pick(signs)}{closer}"

    def source():
        middle = [tag("{#", "c", "#}"), tag("{{", "1", "}}", ("", "-")), tag("{%", "set a = 1", "%}")]
        return tag("{%", "if true", "%}") + pick(middle) + pick(middle) + tag("{%", "endif", "%}") + pick(["", "\n\n"])

    assert compare([source() for _ in range(500)], [{}]) == 500


def test_random_floats(compare):
    draw = random.Random(2)
    numbers = [round(draw.uniform(-9, 9), draw.randrange(18)) * 10.0 ** draw.randrange(-20, 20) for _ in range(2000)]
    assert compare(["{{ numbers }}{{ numbers | tojson }}"], [{"numbers": numbers}])


@pytest.mark.parametrize(
    "name, rendered",
    [
        ("Qwen-Qwen2.5-7B-Instruct", 21),
        ("Qwen-Qwen3-0.6B", 21),
        ("Qwen3.5-4B", 15),
        ("meta-llama-Llama-3.1-8B-Instruct", 17),
        ("meta-llama-Llama-3.2-3B-Instruct", 17),
        ("meta-llama-Llama-3.3-70B-Instruct", 17),
    ],
)
def test_the_template_of_a_supported_model(compare, path_from, name, rendered):
    """In the other conversations the template raises an error, and ours must fail too."""
    assert compare([(path_from("KEEPQUANT_TEMPLATES") / f"{name}.jinja").read_text()], CHATS) == rendered


def test_published_templates(compare, path_from):
    sources = [path.read_text() for path in sorted(path_from("KEEPQUANT_TEMPLATES").glob("*.jinja"))]
    rendered = compare(sources, CHATS)
    print(f"{len(sources)} templates, {len(sources) * len(CHATS)} cases, of which Jinja2 renders {rendered}")
    assert rendered >= len(sources)


def test_the_default_models_template(compare, path_from):
    config = json.loads((path_from("KEEPQUANT_MODEL_FOLDER") / "tokenizer_config.json").read_text())
    assert compare([config["chat_template"]], CHATS) == len(CHATS)
