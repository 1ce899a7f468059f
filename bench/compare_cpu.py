"""Times keepquant, llama.cpp and ik_llama.cpp on the CPU, in turns, and prints the ratios.

    python bench/compare_cpu.py --llama LLAMA/bin/llama-bench --ik IK/bin/llama-bench MODEL.gguf...

A machine's speed drifts, so each round runs every program once on a test, and a ratio is the median of the rounds'
ratios. ik_llama.cpp runs with and without its run-time repacking, and the faster of the two counts.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Test:
    """A prompt, or decoding after `depth` tokens."""

    prompt: int = 0
    generated: int = 0
    depth: int = 0

    def name(self) -> str:
        return f"pp{self.prompt}" if self.prompt else f"tg{self.generated}" + (f" at {self.depth}" * bool(self.depth))


@dataclass(frozen=True)
class Program:
    name: str
    command: tuple[str, ...]

    def test_flags(self, test: Test) -> list[str]:
        if test.depth and self.name == "ik_llama.cpp":  # it has no -d
            return ["-p", "0", "-n", "0", "-gp", f"{test.depth},{test.generated}"]
        return ["-p", str(test.prompt), "-n", str(test.generated), *(["-d", str(test.depth)] if test.depth else [])]

    def rate(self, model: Path, test: Test, threads: int, repetitions: int) -> float:
        """Tokens a second: the median of one process's samples."""
        flags = ["-m", str(model), "-t", str(threads), "-r", str(repetitions), "-o", "json", *self.test_flags(test)]
        result = subprocess.run([*self.command, *flags], capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            sys.exit(f"{self.name} failed on {model}:\n{result.stderr[-2000:]}")
        (row,) = json.loads(result.stdout)
        return float(statistics.median(row["samples_ts"]))


def list_programs(arguments: argparse.Namespace) -> list[Program]:
    programs = [Program("keepquant", (arguments.keepquant, "bench", "--device", arguments.device))]
    if arguments.llama:
        programs.append(Program("llama.cpp", (arguments.llama, "-fa", "on", "-ngl", "0")))
    if arguments.ik:
        programs += [Program("ik_llama.cpp", (arguments.ik, "-fa", "1", "-ngl", "0", "-rtr", on)) for on in "01"]
    return programs


def compare(programs: list[Program], model: Path, test: Test, arguments: argparse.Namespace) -> list[str]:
    """The cells of one row: our rate, and then each peer's rate and our ratio to it."""
    rates: dict[Program, list[float]] = {program: [] for program in programs}
    for turn in range(arguments.rounds):
        for program in reversed(programs) if turn % 2 else programs:
            rates[program].append(program.rate(model, test, arguments.threads, arguments.repetitions))
    ours = rates[programs[0]]
    cells = [f"{statistics.median(ours):.1f}"]
    for peer in peer_names(programs):
        theirs = max((rates[program] for program in programs if program.name == peer), key=statistics.median)
        ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
        cells.append(f"{statistics.median(theirs):.1f}")
        cells.append(f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f}-{max(ratios):.2f})")
    return cells


def peer_names(programs: list[Program]) -> list[str]:
    return list(dict.fromkeys(program.name for program in programs[1:]))


def counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--llama", help="llama.cpp's llama-bench")
    parser.add_argument("--ik", help="ik_llama.cpp's llama-bench")
    parser.add_argument("--keepquant", default=str(Path(__file__).resolve().parents[1] / "build" / "keepquant"))
    parser.add_argument("--device", default="cpu", help="keepquant's, such as cpu:avx2-plain")
    parser.add_argument("-t", "--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("-p", "--prompts", type=counts, default=[512], help="prompt lengths; 0 for none")
    parser.add_argument("-n", "--generated", type=int, default=64, help="tokens to decode; 0 for none")
    parser.add_argument("-d", "--depths", type=counts, default=[0], help="tokens in the context before decoding")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("-r", "--repetitions", type=int, default=2, help="samples in each round")
    arguments = parser.parse_args()
    programs = list_programs(arguments)
    for path in [*arguments.models, *(Path(program.command[0]) for program in programs)]:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    if len(programs) == 1 or arguments.rounds < 1:
        parser.error("give --llama or --ik, and at least one round")

    tests = [Test(prompt=prompt) for prompt in arguments.prompts if prompt]
    tests += [Test(generated=arguments.generated, depth=depth) for depth in arguments.depths if arguments.generated]
    titles = ["keepquant", *(title for peer in peer_names(programs) for title in (peer, "ratio (range)"))]
    print(f"| model | test | {' | '.join(titles)} |\n|---|---|{'--:|' * len(titles)}", flush=True)
    for model in arguments.models:
        for test in tests:
            print(
                f"| {model.stem} | {test.name()} | {' | '.join(compare(programs, model, test, arguments))} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
