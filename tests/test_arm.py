"""The Arm tiers, cross-compiled and run under qemu-user: the selftest, and logits equal to this machine's."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from support.program import Program

if not os.environ.get("KEEPQUANT_TEST_ARM"):
    pytest.skip("KEEPQUANT_TEST_ARM is not set", allow_module_level=True)

ROOT = Path(__file__).parent.parent
COMPILER = "aarch64-linux-gnu-gcc"
TOKENS = 140  # past the end of a span


def output(*command):
    result = subprocess.run([*map(str, command)], capture_output=True)
    failures = [line for line in result.stdout.splitlines() if not line.endswith(b": ok")]
    assert result.returncode == 0, (result.stderr, failures[-20:])
    return result.stdout


@pytest.fixture(scope="module")
def driver(build):
    """The library is static, so the driver links none of what needs other libraries, whose headers are the host's."""
    folder = build / "arm"
    options = ["SYSTEM_NAME=Linux", "SYSTEM_PROCESSOR=aarch64", f"C_COMPILER={COMPILER}"]
    output(
        "cmake",
        "-S",
        ROOT,
        "-B",
        folder,
        "-DKEEPQUANT_GPU=OFF",
        "-DKEEPQUANT_PROGRAMS=OFF",
        "-DKEEPQUANT_WERROR=ON",
        *(f"-DCMAKE_{option}" for option in options),
    )
    output("cmake", "--build", folder, "--target", "keepquant", "--parallel", len(os.sched_getaffinity(0)))
    output(
        COMPILER,
        "-static",
        f"-I{ROOT}/include",
        ROOT / "tests/arm/driver.c",
        folder / "libkeepquant.a",
        "-lm",
        "-o",
        folder / "driver",
    )
    return folder / "driver"


@pytest.mark.parametrize(("processor", "device"), [("max", "cpu:i8mm"), ("neoverse-n1", "cpu:neon")])
def test_selftest(driver, processor, device):
    assert output("qemu-aarch64", "-cpu", processor, driver, device).count(b": ok\n") > 1000


@pytest.mark.parametrize("model", ["qwen35moe --layers 2 --attention-interval 2", "llama --layers 5 --mix cycle"])
def test_the_best_tier_of_each_processor_gives_our_logits(driver, build, tmp_path, model):
    program = Program(build, tmp_path)
    path = program.synth(model)
    expected = program.logits(path, ids=",".join(map(str, range(TOKENS)))).tobytes()
    for processor in "max", "neoverse-n1", "cortex-a72":
        assert output("qemu-aarch64", "-cpu", processor, driver, "cpu", path, TOKENS) == expected, processor


@pytest.mark.parametrize(("processor", "device"), [("neoverse-n1", "cpu:i8mm"), ("cortex-a72", "cpu:neon")])
def test_an_absent_tier_is_an_error(driver, processor, device):
    result = subprocess.run(["qemu-aarch64", "-cpu", processor, driver, device], capture_output=True, text=True)
    assert result.returncode == 1 and f"{device} is absent" in result.stderr


@pytest.mark.parametrize(("tier", "instruction"), [("neon", r"sdot.*\.4b\[\d\]"), ("i8mm", "smmla")])
def test_tile_kernels_use_their_instruction_and_spill_nothing_around_it(driver, tier, instruction):
    (kernels,) = driver.parent.glob(f"**/tier_{tier}.dir/**/*.o")
    listing = output("aarch64-linux-gnu-objdump", "-d", kernels).decode()
    tiles = re.findall(r"<(?:full|short)_tile_\w+>:\n(.*?)\n\n", listing, re.S)
    assert tiles
    for tile in tiles:
        dots = list(re.finditer(instruction, tile))
        assert dots and not re.search(r"\bq\d+, \[sp", tile[dots[0].start() : dots[-1].end()])
