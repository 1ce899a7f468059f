"""Runs clang-tidy on every tracked source, one file a process, on all cores.

A source that the build compiles many times is checked once, and the CPU kernels once for each set of lanes. The GPU
kernels are checked as the tests' fibers compile them.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Of a source's several commands, those whose object is in one of these targets.
CHOSEN_TARGETS = re.compile(r"/(tier_(scalar|avx2|amx)|fibers_(split_4|hopper_q4_k|relay_q4_k))\.dir/")
FIRMWARE = ROOT / "src/backend/tt/firmware"

Job = tuple[Path, list[str]]


def compiled_flags(build: Path) -> dict[Path, list[list[str]]]:
    """Each source's lists of flags, from the build's own commands."""
    commands: dict[Path, list[str]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        commands.setdefault(Path(entry["file"]).resolve(), []).append(entry["command"])
    flags = {}
    for source, lines in commands.items():
        chosen = [shlex.split(line) for line in [*filter(CHOSEN_TARGETS.search, lines)] or lines[:1]]
        flags[source] = [[word for word in words[1 : words.index("-o")] if word != "-Werror"] for words in chosen]
    return flags


def other_flags(source: Path, build: Path, llama: Path) -> list[str]:
    """For the sources that a test, a tool or a custom command compiles."""
    includes = [f"-I{folder}" for folder in (ROOT / "include", ROOT / "src", build / "generated")]
    if source.parent == FIRMWARE:
        target = ["--target=riscv32", "-march=rv32imf", "-mabi=ilp32", "-ffreestanding", "-nostdlibinc"]
        return [*includes, *target, "-std=gnu11", f"-I{FIRMWARE / 'libc'}"]
    return [*includes, "-std=gnu11", "-D_GNU_SOURCE", "-idirafter", str(llama / "include")]


def passes(job: Job) -> bool:
    source, flags = job
    command = ["clang-tidy-14", "--quiet", str(source), "--", *flags]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        print(f"== {source.relative_to(ROOT)}\n{result.stdout}", flush=True)
    return not result.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build folder with the tests configured")
    parser.add_argument("paths", nargs="*", default=["."], help="only the sources under these")
    parser.add_argument("--llama", type=Path, required=True, help="an installed llama.cpp, for its headers")
    options = parser.parse_intermixed_args()
    build = options.build.resolve()
    names = subprocess.check_output(["git", "ls-files", *options.paths], cwd=ROOT, text=True).splitlines()
    compiled = compiled_flags(build)
    sources = [ROOT / name for name in names if name.endswith(".c")]
    jobs = [(s, flags) for s in sources for flags in compiled.get(s) or [other_flags(s, build, options.llama)]]
    jobs.sort(key=lambda job: job[0].parent.name != "kernels")  # the slowest first
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(passes, jobs)).count(False)
    print(f"clang-tidy: {failures} of {len(jobs)} runs failed")
    sys.exit(bool(failures or not jobs))


if __name__ == "__main__":
    main()
