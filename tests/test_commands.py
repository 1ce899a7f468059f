"""The command line on tiny models: its usage, its input, and the commands that run a prompt."""

import hashlib
import re
from pathlib import Path

import pytest
from support.program import HYBRID, joined

TEXT = "Ein Bär, 熊\n\nand a line more"
GREEDY = ("--temp", 0, "--ignore-eos")


@pytest.fixture(scope="module")
def model(program):
    return program.synth(HYBRID)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("dance", "no command 'dance'"),
        ("run -p a", "-m FILE or -hf"),
        ("run -m a -hf b/c -p a", "-m FILE or -hf"),
        ("run -m MODEL --ids 1", "no flag '--ids'"),
        ("run -m MODEL -p", "-p needs a value"),
        ("run -m MODEL -p a -f b", "only one of"),
        ("run -m MODEL -n 5x", "-n takes a whole number"),
        ("run -m MODEL -b 0", "-b takes a whole number from 1"),
        ("run -m MODEL --temp nan", "--temp takes a number"),
        ("run -m MODEL --seed -2", "--seed takes"),
        ("run -m MODEL --memory-budget 1X", "a size such as 24G"),
        ("logits -m MODEL --ids 1,,2", "--ids takes whole numbers"),
        ("logits -m MODEL --ids 4294967297", "--ids takes whole numbers"),
        ("bench -m MODEL -o xml", "md or json"),
        ("bench --kernels --type Q9_Z", "no format 'Q9_Z'"),
        ("bench --kernels --shape 512x", "--shape takes"),
        ("bench --kernels --shape 512x256x0", "--shape takes"),
        ("battery -m MODEL", "give one of"),
        ("inspect -m MODEL --cache-bits 12", "takes 8 or 16"),
        ("inspect -m MODEL -ctk q4_0 -ctv q4_0", "takes f16 or q8_0"),
        ("inspect -m MODEL -ctk q8_0", "share one type"),
        ("inspect -m MODEL -ctk f16 --cache-bits 8", "contradicts"),
    ],
)
def test_wrong_usage(program, model, arguments, message):
    assert message in program.failure(*arguments.replace("MODEL", model).split(), status=2)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("run -p aaaaaaaaaaaa~~~~~~ -c 4", "more than the context of 4"),
        ("run -p a --device cpu:z80", "z80"),
        ("run -p a --device abacus", "no device 'abacus'"),
        ("run -p a --memory-budget 100K", "does not fit"),
        ("run -f /", "cannot read /"),
        (f"logits --ids {joined([1] * 4097)}", "the context of 4096 that the model was trained for"),
        ("logits --ids 1,512", "token id 512"),
        ("logits --ids 1 -o /dev/full", "No space left"),
        ("logits --ids 1 -o MODEL", "is the model itself"),
        ("battery --oracle MODEL", "not a battery record"),
    ],
    ids=lambda value: value[:30],
)
def test_failures(program, model, arguments, message):
    assert message in program.failure(*arguments.replace("MODEL", model).split(), "-m", model)


def test_a_slip_is_told_what_was_meant(program, model):
    for status, message, *arguments in [
        (1, "follows -hf", "run", "-m", "org/repo"),
        (1, "follows -hf", "run", "-m", "https://huggingface.co/org/repo"),
        (1, "cannot open folder/absent.gguf", "run", "-m", "folder/absent.gguf"),
        (1, "cannot open a?[2J.gguf\\r:", "run", "-m", "a\033[2J.gguf\r"),
        (2, "follows -m", "run", "-hf", model),
        (2, "follows -m", "run", model),
        (2, "--against-model", "battery", "-m", model, "--against", model),
        (2, "one --device", "run", "-ngl", 99),
        (2, "contradicts", "run", "--drafts", 2, "--no-speculation"),
        (2, "must come before '-m'", "-m", model),
        (2, "must end in .gguf", "quantize", ".", "Q8_0"),
    ]:
        assert message in program.failure(*arguments, status=status)


def test_every_flag_is_documented(program):
    manual = "".join(path.read_text() for path in (Path(__file__).parent.parent / "docs").glob("*.md"))
    for command in re.findall(r"^  (\w+) ", program.output("--help"), re.MULTILINE):
        for flag in re.findall(r"^  (-[\w-]+)", program.output(command, "--help"), re.MULTILINE):
            assert re.search(rf"`{flag}[ `]", manual), f"{command} {flag}"


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        f"{TEXT}\n".encode(),
        f"{TEXT}\n".replace("\n", "\r\n").encode("utf-8-sig"),
        f"{TEXT}\n".replace("\n", "\r\n").encode("utf-16"),
        f"\ufeff{TEXT}".encode("utf-16-be"),
    ],
)
def test_text_files_as_editors_save_them(program, model, saved):
    expected = program.json("tokenize", "-m", model, "-p", TEXT)
    assert program.json("tokenize", "-m", model, "-f", program.written(saved)) == expected
    assert program.json("tokenize", "-m", model, stdin=saved) == expected


def test_other_bytes(program, model):
    exact = program.json("tokenize", "-m", model, "-bf", program.written(b"a\r\n"))
    assert (
        exact
        == program.json("tokenize", "-m", model, "-p", "a\r\n")
        != program.json("tokenize", "-m", model, "-p", "a")
    )
    assert "not UTF-8 at byte 3" in program.failure("run", "-m", model, "-f", program.written("café!".encode("cp1252")))


def test_logits_of_text_and_their_digest(program, model):
    path, ids = program.new_path(), program.json("tokenize", "-m", model, "-p", TEXT)
    digest = program.output("logits", "-m", model, "-p", TEXT, "-o", path, "-b", 5, "-t", 3)
    assert digest == hashlib.sha256(path.read_bytes()).hexdigest() + "\n"
    assert path.read_bytes() == program.logits(model, ids=joined(ids)).tobytes()


def test_run(program, model):
    def run(*flags):
        return program.output("run", "-m", model, "-p", TEXT, "-n", 12, "--ignore-eos", *flags)

    assert run("--temp", 0) == run("--temp", 1, "--top-k", 1) == run("--temp", 0, "--device", "ref", "-b", 3)
    assert run("--temp", 1, "--seed", 7) == run("--temp", 1, "--seed=7", "-t", 1) != run("--temp", 1, "--seed", 8)
    assert run("--temp", 0, "--presence-penalty", -100) != run("--temp", 0)


def test_run_stops_at_a_full_context(program, model):
    length = len(program.json("tokenize", "-m", model, "-p", TEXT))
    full = program.run("run", "-m", model, "-p", TEXT, "-c", length + 5, *GREEDY)
    assert (full.returncode, b"is full" in full.stderr) == (0, True)
    assert full.stdout.decode() == program.output("run", "-m", model, "-p", TEXT, "-n", 6, *GREEDY)


def test_devices_and_selftest(program):
    assert re.search(r"^cpu:scalar .*\n.*MiB free.*\n.* Q4_K ", program.output("devices"), re.MULTILINE)
    assert re.search(r"^\| Q4_K \| 4.50 \|( yes \|)+$", program.output("devices", "--markdown"), re.MULTILINE)
    assert re.search(r" [1-9]\d* passed, 0 failed", program.output("selftest", "--device", "cpu", "--filter", "pick"))
    assert program.run("selftest", "--device", "cpu", "--filter", "no such check").returncode == 1
