"""The command line, on tiny models."""

import hashlib
import json
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from support.program import IDS

TEXT = "Ein Bär, 熊\n\nand a line more"
GREEDY = ("--temp", 0, "--ignore-eos")


@pytest.fixture(scope="module")
def model(program):
    return program.synth("qwen35 --layers 2 --attention-interval 2")


def written(program, contents):
    path = program.new_path()
    path.write_bytes(contents)
    return path


def joined(ids):
    return ",".join(map(str, ids))


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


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
    assert program.json("tokenize", "-m", model, "-f", written(program, saved)) == expected
    assert program.json("tokenize", "-m", model, stdin=saved) == expected


def test_other_bytes(program, model):
    exact = program.json("tokenize", "-m", model, "-bf", written(program, b"a\r\n"))
    assert (
        exact
        == program.json("tokenize", "-m", model, "-p", "a\r\n")
        != program.json("tokenize", "-m", model, "-p", "a")
    )
    assert "not UTF-8 at byte 3" in program.failure(
        "run", "-m", model, "-f", written(program, "café!".encode("cp1252"))
    )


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


def test_inspect(program, model):
    def inspect(*flags):
        return program.json("inspect", "-m", model, "--json", "-c", 1000, *flags)

    report, expanded = inspect(), inspect("--expand")
    assert report["fits"]
    assert report["total_bytes"] == sum(report[f"{part}_bytes"] for part in ("weight", "cache", "state", "scratch"))
    for kept, decoded in zip(report["tensors"], expanded["tensors"], strict=True):
        if kept["route"] == "quantized":
            assert kept["kernel"]
            assert (decoded["route"], decoded["resident_bytes"] >= 2 * np.prod(kept["shape"])) == ("expanded", True)
    assert expanded["weight_bytes"] > 2.5 * report["weight_bytes"]
    assert inspect("--parallel", 3)["state_bytes"] == 3 * report["state_bytes"]
    tight = inspect("--memory-budget", "1M")
    assert (tight["fits"], tight["max_context"], tight["budget_bytes"]) == (False, 0, 1 << 20)
    assert "does not fit" in program.output("inspect", "-m", model, "--memory-budget", "1M")
    assert program.output("inspect", "-m", model, "--ops").count("\nmatmul ") == 9


def test_the_8_bit_cache(program):
    model = program.synth("qwen3 --layers 2 --mix F32")
    wide, narrow = (program.json("inspect", "-m", model, "--json", "-c", 1024, "--cache-bits", n) for n in (16, 8))
    assert (wide["cache_bits"], narrow["cache_bits"]) == (16, 8)
    assert 0.5 < narrow["cache_bytes"] / wide["cache_bytes"] < 0.53

    exact, rounded = program.logits(model), program.logits(model, "--cache-bits", 8)
    assert 0 < np.linalg.norm(rounded - exact) < 0.02 * np.linalg.norm(exact)
    assert program.logits(model, "-ctk", "q8_0", "-ctv", "q8_0").tobytes() == rounded.tobytes()
    text = written(program, TEXT.encode())
    command = ("perplexity", "-m", model, "-f", text, "-c", 16, "--json", "--cache-bits", 8, "--against")
    assert program.json(*command, "cpu")["kl_divergence"] == 0 < program.json(*command, "cache16")["kl_divergence"]


def test_the_forecast_is_the_measured_peak(program):
    """Beyond what the program takes with the smallest model, the peak is the forecast, within 2%."""

    def forecast_and_peak(path):
        result = program.run("logits", "-m", path, "--device", "cpu", "--ids", IDS, "-v")
        return np.array(re.search(r"forecast (\S+) MiB, peak host RSS (\S+)", result.stderr.decode()).groups(), float)

    if b"__asan_init" in (program.build / "keepquant").read_bytes():
        pytest.skip("the address sanitizer takes memory of its own")
    large = Path(program.synth("qwen3moe --width 1024 --experts 128 --expert-ffn 1024"))
    report = program.json("inspect", "-m", large, "--device", "cpu", "--json")
    assert report["weight_bytes"] == pytest.approx(sum(tensor["file_bytes"] for tensor in report["tensors"]), rel=0.01)
    forecast, peak = forecast_and_peak(large) - forecast_and_peak(program.synth("llama --layers 1"))
    large.unlink()
    assert peak == pytest.approx(forecast, rel=0.02)


def test_perplexity(program, model):
    text, length = " ".join(f"{n * n} ist größer" for n in range(20)), 40
    ids = np.array(program.json("tokenize", "-m", model, "-p", text))
    losses, divergences = [], []
    for chunk in ids[: 2 * length].reshape(2, length):
        ours, other = (log_softmax(program.logits(model, *arm, ids=joined(chunk))) for arm in ((), ("--expand",)))
        for position in range(length // 2, length - 1):
            losses.append(-ours[position, chunk[position + 1]])
            divergences.append(np.exp(other[position]) @ (other[position] - ours[position]))

    command = ("perplexity", "-m", model, "-f", written(program, text.encode()), "--json")
    report = program.json(*command, "-c", length, "--chunks", 2, "--against", "expand")
    assert report["tokens"] == len(losses)
    assert report["perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-6)
    assert report["kl_divergence"] == pytest.approx(np.mean(divergences), rel=1e-6)
    assert "fewer than one chunk of 4000" in program.failure(*command, "-c", 4000)


def test_battery(program, model):
    command, path = ("battery", "-m", model, "--json"), program.new_path()
    assert program.json(*command, "--against", "cpu")["identical_logits"] == 16
    assert program.json(*command, "--against", "expand", "--max-gap", 100)["identical_logits"] == 0
    assert program.json(*command, "--cache-bits", 8, "--against", "cpu")["must_be_identical"]
    assert not program.json(*command, "--cache-bits", 8, "--against", "cache16")["must_be_identical"]

    program.output(*command, "--record", path)
    assert program.json(*command, "--oracle", path)["strictly_equal"] == 16
    data, prompt = bytearray(path.read_bytes()), program.json(*command, "--prompts")[0]
    assert struct.unpack_from(f"<4s{4 + len(prompt)}i", data) == (b"KQB1", 512, 16, 16, len(prompt), *prompt)
    picks = np.frombuffer(data, "<i4", 16, 20 + 4 * len(prompt))
    logits = np.frombuffer(data, "<f4", 16 * 512, 84 + 4 * len(prompt)).reshape(16, 512)
    assert logits.tobytes() == program.logits(model, ids=joined([*prompt, *picks[:-1]]))[-16:].tobytes()
    assert list(picks) == list(logits.argmax(axis=1))

    # An oracle that prefers another last token, by a little and then by too much.
    best, picks[-1] = logits[-1].max(), (picks[-1] + 1) % 512
    for gap, status in ((0.25, 0), (0.75, 1)):
        logits[-1, picks[-1]] = best + gap
        result = program.run(*command, "--oracle", written(program, data))
        report = json.loads(result.stdout)
        assert (result.returncode, report["strictly_equal"]) == (status, 15)
        assert report["max_gap"] == pytest.approx(gap, abs=1e-5)
    assert "cut short" in program.failure(*command, "--oracle", written(program, data[:-1]))


def test_bench(program, model):
    tests = program.json("bench", "-m", model, "-p", "0,6", "-n", 3, "-d", "0,5", "-npl", "1,2", "-r", 3, "-o", "json")
    shapes = [(test["n_prompt"], test["n_gen"], test["n_parallel"], test["n_depth"]) for test in tests]
    assert shapes == [(*shape, depth) for depth in (0, 5) for shape in ((6, 0, 1), (0, 3, 1), (0, 3, 2))]
    for test in tests:
        assert len(test["samples_ts"]) == 3
        assert test["avg_ts"] == pytest.approx(np.mean(test["samples_ts"]))


def test_bench_kernels(program):
    (test,) = program.json("bench", "--kernels", "--type", "q8_0", "--shape", "512x1024x8", "--tokens", 2, "-o", "json")
    assert [test[key] for key in ("type", "rows", "columns", "experts", "slots", "tokens")] == [
        "Q8_0",
        512,
        1024,
        8,
        8,
        2,
    ]
    assert test["bytes_per_second"] * test["seconds"] == pytest.approx(8 * 512 * 1024 * 34 / 32)


def test_devices_and_selftest(program):
    assert re.search(r"^cpu:scalar .*\n.*MiB free.*\n.* Q4_K ", program.output("devices"), re.MULTILINE)
    assert re.search(r"^\| Q4_K \| 4.50 \|( yes \|)+$", program.output("devices", "--markdown"), re.MULTILINE)
    assert re.search(r" [1-9]\d* passed, 0 failed", program.output("selftest", "--device", "cpu", "--filter", "pick"))
    assert program.run("selftest", "--device", "cpu", "--filter", "no such check").returncode == 1
