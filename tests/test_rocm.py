"""The program on an AMD GPU, or on AMD's emulator. Those tests skip where no HIP device answers."""

import re
import subprocess
from pathlib import Path

import pytest
from support.program import IDS

REPORT = Path(__file__).parent.parent / "tools/device_report.sh"
PROMPT = ",".join(str(7 * i % 500) for i in range(40))  # long enough for the kernels of many tokens


@pytest.fixture(scope="module")
def listed(program):
    """The name and description of each of the back end's devices."""
    found = re.findall(r"^(rocm\S*) +(.*)", program.output("devices"), flags=re.MULTILINE)
    return found or pytest.skip("this build has no GPU back end")


@pytest.fixture(scope="module")
def card(listed):
    names = [name for name, description in listed if not description.startswith("not available")]
    return names[0] if names else pytest.skip(f"no HIP device answers; {listed[0][0]} is {listed[0][1]}")


def expect_the_cpus_logits(program, card, model, ids, *flags):
    expected = program.logits(model, "-c", 64, *flags, ids=ids)
    assert program.logits(model, "-c", 64, *flags, "--device", card, ids=ids).tobytes() == expected.tobytes()


@pytest.mark.parametrize("preset", ["qwen35", "qwen35moe"])
@pytest.mark.parametrize("arm", [[], ["--expand"], ["--cache-bits", 8]], ids=["quantized", "expanded", "8-bit cache"])
@pytest.mark.parametrize(("ids", "batch"), [(PROMPT, 35), (IDS, 1)], ids=["eager", "graph"])
def test_tiny_models(program, card, preset, arm, ids, batch):
    model = program.synth(f"{preset} --layers 2 --attention-interval 2 --state-size 128")
    expect_the_cpus_logits(program, card, model, ids, "-b", batch, *arm)


def test_two_tokens_of_a_real_model(program, card, path_from):
    expect_the_cpus_logits(program, card, path_from("KEEPQUANT_MODEL"), "504,3575", "-b", 1)


def test_without_a_card_the_reason_is_the_one_listed(program, listed):
    name, description = listed[0]
    if not description.startswith("not available"):
        pytest.skip("a HIP device answers")
    assert description.removeprefix("not available: ") in program.failure("selftest", "--device", name)


def test_the_report_goes_on_after_a_failure(program):
    """A device that does not exist is the only fault that any of the report's commands finds in its arguments."""
    command = [REPORT, program.build / "keepquant", "absent", "-m", program.synth("qwen35 --layers 1")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (1, "")
    assert result.stdout.count("no device 'absent'") == result.stdout.count("FAILED with status") == 5
    assert result.stdout.endswith("Some parts FAILED.\n")
