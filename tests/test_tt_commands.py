"""The command line on Tenstorrent's simulator, where KEEPQUANT_TTSIM names it."""

import json
import subprocess

import pytest

NARROW = "--width 32 --ffn 32 --heads 1 --kv-heads 1 --head-size 16 --mix Q8_0"
DELTA_NET = f"qwen35 --layers 2 --attention-interval 2 --key-heads 1 --value-heads 2 --state-size 16 {NARROW}"


@pytest.fixture(scope="module")
def program(program, path_from):
    path_from("KEEPQUANT_TTSIM")
    return program


def battery(program, *flags):
    """With no time limit, since a busy machine simulates slowly."""
    command = [program.build / "keepquant", "battery", "--json", *flags]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


@pytest.mark.parametrize("mix", ["Q4_K_M", "UD-Q4_K_M"])
def test_the_27b_fits_with_no_slow_kernel(program, mix):
    model = program.synth(f"27B --mix {mix} --hollow 1")
    report = program.json("inspect", "-m", model, "--device", "tt", "-c", 32768, "--json")
    assert report["admitted"] and report["fits"] and report["total_bytes"] < 32e9
    matrices = [tensor for tensor in report["tensors"] if tensor["role"] == "matrix"]
    assert {tensor["kernel"] for tensor in matrices} == {"matrix"}
    assert ("IQ3_S" in {tensor["type"] for tensor in matrices}) == mix.startswith("UD")
    assert report["weight_bytes"] == pytest.approx(sum(tensor["file_bytes"] for tensor in report["tensors"]), rel=0.01)


@pytest.mark.parametrize("shape, exact", [(DELTA_NET, False), (f"llama --layers 1 {NARROW}", True)])
def test_the_battery_demands_the_same_bits_unless_an_op_is_inexact(program, monkeypatch, shape, exact):
    monkeypatch.setenv("KEEPQUANT_TT_TILES", "4")
    report = battery(program, "-m", program.synth(shape), "--device", "tt", "--against", "cpu")
    assert report["passed"] and report["must_be_identical"] == exact
    assert report["identical_logits"] == 16 or not exact


def test_devices_names_the_inexact_op(program, monkeypatch):
    monkeypatch.setenv("KEEPQUANT_TT_TILES", "1")
    listed = program.output("devices")
    assert listed.count("inexact") == 1 and "its delta op is inexact" in listed.partition("tt:sim")[2]
