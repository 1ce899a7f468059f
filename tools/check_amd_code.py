"""Checks the machine code that a build made for AMD GPUs, and prints what each kernel uses.

python tools/check_amd_code.py BUILD_FOLDER [--llvm-suffix=-19]

No kernel may spill to memory or use scratch memory, all run in waves of 32, and those that multiply must use the
hardware's byte dots or matrix instructions, and 16-byte loads.
"""

import argparse
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

DOT, WMMA, WIDE_LOAD = r"v_dot4c?_i32_iu?8", r"v_wmma_i32_16x16x16_iu8", r"global_load_(b128|dwordx4)"
ONE_TOKEN, MANY_TOKENS = ("kq_matvec", "kq_mixture"), ("kq_split", "kq_sweep", "kq_attend")
WIDE_FLAT_LOAD = r"flat_load_(b128|dwordx4)"  # shuffles and shared memory would wait for it


class Kernel(NamedTuple):
    name: str
    target: str
    facts: dict[str, int]  # from the code object's notes
    instructions: Counter[str]

    def uses(self, pattern: str) -> int:
        return sum(count for name, count in self.instructions.items() if re.match(pattern, name))


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def read_kernels(image: Path, llvm_suffix: str) -> list[Kernel]:
    listing = re.split(r"^\w+ <(\w+)>:$", output_of(f"llvm-objdump{llvm_suffix}", "-d", image), flags=re.MULTILINE)
    code = dict(zip(listing[1::2], listing[2::2], strict=True))
    kernels = []
    for notes in output_of(f"llvm-readelf{llvm_suffix}", "--notes", image).split("- .args:")[1:]:
        name = re.findall(r"\.symbol: +(\w+)\.kd", notes)[0]
        facts = {key: int(value) for key, value in re.findall(r"\.(\w+): +(\d+)$", notes, flags=re.MULTILINE)}
        instructions = Counter(re.findall(r"^\t(\w+)", code[name], flags=re.MULTILINE))
        kernels.append(Kernel(name, image.suffix[1:], facts, instructions))
    return kernels


def faults_of(kernel: Kernel) -> list[str]:
    many_tokens, one_token = kernel.name.startswith(MANY_TOKENS), kernel.name.startswith(ONE_TOKEN)
    wants_wmma = many_tokens and not kernel.target.startswith("gfx10")
    multiplies = many_tokens or one_token
    faults = {
        "spills vector registers": kernel.facts["vgpr_spill_count"] > 0,
        "uses scratch memory": kernel.facts["private_segment_fixed_size"] > 0,
        "is not in waves of 32": kernel.facts["wavefront_size"] != 32,
        "has no WMMA": wants_wmma and not kernel.uses(WMMA),
        "has no byte dot": multiplies and not wants_wmma and not kernel.uses(DOT),
        "has no 16-byte load": multiplies and not kernel.uses(WIDE_LOAD),
        "loads 16 bytes through a pointer of unknown kind": kernel.uses(WIDE_FLAT_LOAD) > 0,
    }
    return [fault for fault, found in faults.items() if found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("build", type=Path)
    parser.add_argument("--llvm-suffix", default="", help="ends the names of llvm-objdump and llvm-readelf")
    options = parser.parse_args()
    images = sorted(options.build.glob("src/backend/gpu/*.gfx????"), key=lambda image: (image.suffix, image.name))
    kernels = [kernel for image in images for kernel in read_kernels(image, options.llvm_suffix)]
    if not kernels:
        sys.exit(f"{options.build} has no code for AMD GPUs; configure it with -DKEEPQUANT_ROCM_TARGETS")
    print("target  kernel                VGPRs  SGPRs in lanes   dots   WMMA  16-byte loads")
    faults = []
    for kernel in kernels:
        print(
            f"{kernel.target} {kernel.name:21} {kernel.facts['vgpr_count']:5} {kernel.facts['sgpr_spill_count']:15}"
            f" {kernel.uses(DOT):6} {kernel.uses(WMMA):6} {kernel.uses(WIDE_LOAD):14}"
        )
        faults += [f"{kernel.name} for {kernel.target} {fault}" for fault in faults_of(kernel)]
    for target in sorted({kernel.target for kernel in kernels}):
        names = [kernel.name for kernel in kernels if kernel.target == target]
        missing = [start for start in ONE_TOKEN + MANY_TOKENS if not any(name.startswith(start) for name in names)]
        faults += [f"{target} has no {start}" for start in missing]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
