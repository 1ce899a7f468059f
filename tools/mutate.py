"""Shows that the tests can fail: breaks a copy of the tree in one place at a time, and expects a named test to notice.

python tools/mutate.py [-k WORD] [CMAKE_OPTION...]
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
TREE = ["CMakeLists.txt", "cmake", "include", "src", "app", "bench", "examples", "tests"]


class Mutation(NamedTuple):
    name: str
    path: str  # under src
    old: str
    new: str
    test: str  # a test program and its arguments


# Headers come last, so that undoing one shares a build of the kernels with applying the next.
# fmt: off
MUTATIONS = [
    Mutation("admission: a missing kernel is admitted", "program/admit.c",
             "!status && refused", "!status && refused && false", "test_engine"),
    Mutation("admission: a kernel's size step is ignored", "program/bind.c",
             "size % row->size_step", "false", "test_matrix"),
    Mutation("fit: the loader does not ask", "engine/load.c",
             "KQ_TRY(check_fit(", "(void)(check_fit(", "test_engine"),
    Mutation("dispatch: any format's row will do", "program/bind.c",
             " || row->format != wanted->format", "", "test_engine"),
    Mutation("dispatch: a 16-bit cache's row will do for 8 bits", "program/bind.c",
             " || row->byte_cache != wanted->byte_cache", "", "test_engine"),
    Mutation("codebook: one weight of one IQ2_S entry", "format/codebooks/iq2_s.inc",
             "0x00000000, 0x00000002,", "0x00000000, 0x00000001,", "test_codebooks"),
    Mutation("codebook: the device's copy is short", "backend/host.c",
             "&kq_host_codebooks, sizeof *host", "&kq_host_codebooks, sizeof *host - 4", "test_selftest cpu codebooks"),
    Mutation("rounding: Q8_K ties go outward", "format/activation.c", "rintf(", "roundf(", "test_goldens"),
    Mutation("sign: Q8_K takes the last of two equal peaks", "format/activation.c",
             "> kq_magnitude_bits(peak)", ">= kq_magnitude_bits(peak)", "test_goldens"),
    Mutation("contraction: a term is fused with its sum", "backend/ref/matmul.c",
             "sum += kq_term(d, block->d, (float)dot)", "sum = kq_fma(d * block->d, (float)dot, sum)", "test_goldens"),
    Mutation("experts: ids keep only a byte", "backend/cpu/matmul.c",
             "->experts ? id : -1", "->experts ? id & 255 : -1", "test_kernel_faults"),
    Mutation("experts: a bad id is not flagged", "backend/cpu/matmul.c",
             "*op->bad_id = 1", "*op->bad_id = 0", "test_selftest cpu bad"),
    Mutation("experts: the host accepts one id too many", "engine/matrix_multiply.c",
             ">= matrix->weight.experts", "> matrix->weight.experts", "test_matrix"),
    Mutation("offset: an expert's place wraps at 4 GiB", "program/upload.c",
             "+ expert * expert_stride", "+ (uint32_t)(expert * expert_stride)", "test_large_offsets"),
    Mutation("scale: Q4_K drops a high bit of its later scales", "format/types/q4_k.h",
             "scale >> 6 << 4", "scale >> 7 << 5", "test_goldens"),
    Mutation("scale: IQ3_XXS's unit is doubled", "format/types/iq3_xxs.h",
             ".unit_shift = 1", ".unit_shift = 0", "test_goldens"),
    Mutation("sign: the eighth of an IQ2 octet is not derived", "format/octets.h",
             "stored | (parity & 0xf0000000u)", "stored", "test_goldens"),
    Mutation("overflow: activation factors always round to f16", "format/activation.h",
             "kq_bits_of(65520.0f)", "KQ_INFINITY_BITS", "test_kernel_faults"),
    Mutation("dispatch: BF16 weights take the CPU's F16 kernels", "backend/cpu/kernels/panels.h",
             "KERNELS_OF(bf16, tiles)", "KERNELS_OF(f16, tiles)", "test_selftest cpu matmul/BF16"),
    Mutation("edge: the CPU stores a whole vector at a row's end", "backend/cpu/kernels/strip.h",
             "store_some(output + at, rows - at,", "store_some(output + at, LANES,", "test_selftest cpu matmul/Q4_K"),
    Mutation("journal: a lone accepted draft is forgotten", "backend/cpu/kernels/delta.h",
             "accepted > 0", "accepted > 1", "test_selftest cpu tentative"),
]
# fmt: on


def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")


def must_run(*command: str | Path) -> None:
    result = run(*command)
    if result.returncode:
        sys.exit(result.stdout)


def passes(build: Path, test: str) -> bool:
    """A mutant that does not compile proves nothing, so that stops the run."""
    program, *arguments = test.split()
    must_run("cmake", "--build", build, "--parallel", "--target", program)
    return run(build / "tests" / program, *arguments).returncode == 0


def survives(copy: Path, mutation: Mutation) -> bool:
    path = copy / "src" / mutation.path
    original = path.read_text()
    path.write_text(original.replace(mutation.old, mutation.new))
    passed = passes(copy / "build", mutation.test)
    path.write_text(original)
    print(f"{'SURVIVED' if passed else 'caught':9} {mutation.name:55} {mutation.test}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", default="", metavar="WORD", help="only the mutations with this in their name")
    arguments, cmake_options = parser.parse_known_args()
    mutations = [mutation for mutation in MUTATIONS if arguments.k in mutation.name]
    if not mutations:
        parser.error(f"no mutation has {arguments.k!r} in its name")
    for mutation in mutations:
        if (ROOT / "src" / mutation.path).read_text().count(mutation.old) != 1:
            sys.exit(f"src/{mutation.path} no longer has exactly one {mutation.old!r}")

    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in TREE:
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, copy / name)
        host_only = ["-DKEEPQUANT_GPU=OFF", "-DKEEPQUANT_TT_CLANG="]
        must_run("cmake", "-S", copy, "-B", copy / "build", "-DKEEPQUANT_TESTS=ON", *host_only, *cmake_options)
        must_run("cmake", "--build", copy / "build", "--parallel", "--target", "keepquant-synth")  # tests run it
        for test in sorted({mutation.test for mutation in mutations}):
            if not passes(copy / "build", test):
                sys.exit(f"{test} fails with no mutation")
        survivors = sum(survives(copy, mutation) for mutation in mutations)
    print(f"{len(mutations) - survivors} of {len(mutations)} mutations were caught")
    sys.exit(survivors > 0)


if __name__ == "__main__":
    main()
