"""What `inspect` says a model will take, against what it takes."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.install import skip_if_sanitized
from support.program import HYBRID, IDS


@pytest.fixture(scope="module")
def model(program):
    return program.synth(HYBRID)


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
    text = program.written("Ein Bär, 熊\n\nand a line more".encode())
    command = ("perplexity", "-m", model, "-f", text, "-c", 16, "--json", "--cache-bits", 8, "--against")
    assert program.json(*command, "cpu")["kl_divergence"] == 0 < program.json(*command, "cache16")["kl_divergence"]


def test_the_forecast_is_the_measured_peak(program):
    """Beyond what the program takes with the smallest model, the peak is the forecast, within 2%."""

    def forecast_and_peak(path):
        result = program.run("logits", "-m", path, "--device", "cpu", "--ids", IDS, "-v")
        return np.array(re.search(r"forecast (\S+) MiB, peak host RSS (\S+)", result.stderr.decode()).groups(), float)

    skip_if_sanitized(program.build, "a sanitizer takes memory of its own")
    large = Path(program.synth("qwen3moe --width 1024 --experts 128 --expert-ffn 1024"))
    report = program.json("inspect", "-m", large, "--device", "cpu", "--json")
    assert report["weight_bytes"] == pytest.approx(sum(tensor["file_bytes"] for tensor in report["tensors"]), rel=0.01)
    forecast, peak = forecast_and_peak(large) - forecast_and_peak(program.synth("llama --layers 1"))
    large.unlink()
    assert peak == pytest.approx(forecast, rel=0.02)
