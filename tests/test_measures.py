"""The commands that measure a model: perplexity, battery and bench."""

import json
import struct

import numpy as np
import pytest
from support.program import HYBRID, joined


@pytest.fixture(scope="module")
def model(program):
    return program.synth(HYBRID)


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def test_perplexity(program, model):
    text, length = " ".join(f"{n * n} ist größer" for n in range(20)), 40
    ids = np.array(program.json("tokenize", "-m", model, "-p", text))
    losses, divergences = [], []
    for chunk in ids[: 2 * length].reshape(2, length):
        ours, other = (log_softmax(program.logits(model, *arm, ids=joined(chunk))) for arm in ((), ("--expand",)))
        for position in range(length // 2, length - 1):
            losses.append(-ours[position, chunk[position + 1]])
            divergences.append(np.exp(other[position]) @ (other[position] - ours[position]))

    command = ("perplexity", "-m", model, "-f", program.written(text.encode()), "--json")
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
        result = program.run(*command, "--oracle", program.written(data))
        report = json.loads(result.stdout)
        assert (result.returncode, report["strictly_equal"]) == (status, 15)
        assert report["max_gap"] == pytest.approx(gap, abs=1e-5)
    assert "cut short" in program.failure(*command, "--oracle", program.written(data[:-1]))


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
