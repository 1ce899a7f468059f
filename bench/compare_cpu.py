"""Times keepquant, llama.cpp and ik_llama.cpp on the CPU, in turns, and prints the ratios.

    python bench/compare_cpu.py --llama LLAMA/bin/llama-bench --ik IK/bin/llama-bench [MODEL.gguf...]

With no model it writes the synthetic ones of docs/benchmarks.md, one at a time, in up to 4.4 GB of the temporary
folder. A machine's speed drifts, so each round runs every program once on a model, and a ratio is the median of the
rounds' ratios. ik_llama.cpp runs with and without its run-time repacking, and in each test the faster counts.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median, median_low
from typing import Any

from comparison import chart, output_of

OURS, LLAMA, IK = "keepquant", "llama.cpp", "ik_llama.cpp"
MODELS = {f"0.8B {mix}": ["0.8B", "--mix", mix] for mix in ("Q4_K_M", "Q8_0", "IQ4_XS", "IQ3_XXS", "IQ2_XXS")} | {
    "4B Q4_K_M": ["4B", "--mix", "Q4_K_M"],
    "35B-A3B IQ4_XS, 8 layers": ["35B-A3B", "--mix", "IQ4_XS", "--layers", "8"],
}
FIRST_PROMPT, FIRST_PROMPT_TOKENS = "1 2 3 4 5 6 7 8 9", 17


@dataclass(frozen=True)
class Program:
    name: str
    path: Path
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Figure:
    value: float
    share: tuple[int, str] | None = None  # the percentage of a ceiling, and which


Figures = dict[str, Figure]  # by test


def time_tests(program: Program, common: list[Any], prompts: list[int], generated: int, depth: int) -> list[Figure]:
    """Tokens a second, as the median of one process's samples: for each prompt, and then for decoding."""
    flags = [*program.flags, *common, "-p", ",".join(map(str, prompts or [0]))]
    if depth and program.name == IK:  # it has no -d
        flags += ["-n", 0, "-gp", f"{depth},{generated}"]
    else:
        flags += ["-n", generated, *(["-d", depth] if depth else [])]
    if program.name != OURS:
        return [Figure(median(row["samples_ts"])) for row in json.loads(output_of(program.path, *flags, "-o", "json"))]
    rows = [line.split("|")[-3:-1] for line in output_of(program.path, "bench", *flags).splitlines()[2:]]
    return [Figure(float(rate), (int(share.split("%")[0]), share.split()[-1])) for rate, share in rows]


def time_rates(arguments: argparse.Namespace, model: Path, program: Program) -> Figures:
    common = ["-m", model, "-t", arguments.threads, "-r", arguments.repetitions]
    figures: Figures = {}
    for depth in sorted({0, *arguments.depths}):
        prompts = [] if depth else [prompt for prompt in arguments.prompts if prompt]
        generated = arguments.generated if depth in arguments.depths else 0
        names = [f"pp{prompt}" for prompt in prompts]
        names += [f"tg{generated}" + f" at {depth:,}" * bool(depth)] * bool(generated)
        if names:
            figures.update(zip(names, time_tests(program, common, prompts, generated, depth), strict=True))
    return figures


def time_process(arguments: argparse.Namespace, model: Path, program: Program, generated: int) -> tuple[Figure, Figure]:
    """Milliseconds and peak MiB of a process that loads the model, reads a short prompt and generates."""
    peers = ["-p", 0, "-n", 0, "-pg", f"{FIRST_PROMPT_TOKENS},{generated - 1}", "-r", 1]
    job = {
        OURS: ["run", "-p", FIRST_PROMPT, "-n", generated, "--ignore-eos", "-c", 256],  # llama-bench's least context
        LLAMA: [*peers, "--no-warmup"],
        IK: [*peers, "-w", 0],
    }[program.name]
    command = [str(word) for word in (program.path, *job, *program.flags, "-m", model, "-t", arguments.threads)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"this failed: {' '.join(command)}")
    return Figure(1000 * (time.perf_counter() - start)), Figure(usage.ru_maxrss / 1024)


def time_start_up(arguments: argparse.Namespace, model: Path, program: Program) -> Figures:
    """The longer run shows what a program puts off until after its first token."""
    with model.open("rb") as file, open(os.devnull, "wb") as nowhere:
        shutil.copyfileobj(file, nowhere, 1 << 20)  # into the page cache
    first, _ = time_process(arguments, model, program, 1)
    whole, peak = time_process(arguments, model, program, max(arguments.generated, 1))
    return {"first token, ms": first, f"{arguments.generated} tokens, ms": whole, "peak RSS, MiB": peak}


def take_turns(
    programs: list[Program], rounds: int, measure: Callable[[Program], Figures]
) -> dict[str, dict[Program, list[Figure]]]:
    results: dict[str, dict[Program, list[Figure]]] = {}
    for turn in range(rounds):
        for program in reversed(programs) if turn % 2 else programs:
            for test, figure in measure(program).items():
                results.setdefault(test, {each: [] for each in programs})[program].append(figure)
    return results


def spelled(values: list[float]) -> str:
    return f"{median(values):,.{0 if median(values) >= 100 else 1}f}"


def summarize(figures: dict[Program, list[Figure]], less_is_better: bool) -> tuple[list[str], float]:
    """The cells of one row, and how many times better we are than the last peer."""
    values = {program: [figure.value for figure in rounds] for program, rounds in figures.items()}
    us, *peers = figures
    cells = [spelled(values[us])]
    if shares := [figure.share for figure in figures[us] if figure.share]:
        cells.append("{}% of {}".format(*median_low(shares)))
    for name in dict.fromkeys(peer.name for peer in peers):
        theirs = (min if less_is_better else max)((values[peer] for peer in peers if peer.name == name), key=median)
        pairs = zip(values[us], theirs, strict=True)
        ratios = [other / mine if less_is_better else mine / other for mine, other in pairs]
        cells += [spelled(theirs), f"**{median(ratios):.2f}** ({min(ratios):.2f}-{max(ratios):.2f})"]
    return cells, median(ratios)


def list_programs(arguments: argparse.Namespace) -> list[Program]:
    programs = [Program(OURS, arguments.build / "keepquant", ("--device", arguments.device))]
    if arguments.llama:
        programs.append(Program(LLAMA, arguments.llama, ("-fa", "on", "-ngl", "0")))
    if arguments.ik:
        programs += [Program(IK, arguments.ik, ("-fa", "1", "-ngl", "0", "-rtr", on)) for on in "01"]
    return programs


def each_model(arguments: argparse.Namespace) -> Iterator[tuple[str, Path]]:
    yield from ((path.stem, path) for path in arguments.models)
    for name, (preset, *flags) in {} if arguments.models else MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.gguf"
            output_of(arguments.build / "keepquant-synth", preset, path, *flags)
            yield name, path


def counts(text: str) -> list[int]:
    return list(dict.fromkeys(int(count) for count in text.split(",")))


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument("--llama", type=Path, help="llama.cpp's llama-bench")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-bench")
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parents[1] / "build", help="keepquant's")
    parser.add_argument("--device", default="cpu", help="keepquant's, such as cpu:avx2-plain")
    parser.add_argument("-t", "--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("-p", "--prompts", type=counts, default=[512], help="prompt lengths; 0 for none")
    parser.add_argument("-n", "--generated", type=int, default=32, help="tokens to decode; 0 for none")
    parser.add_argument("-d", "--depths", type=counts, default=[0], help="tokens in the context before decoding")
    parser.add_argument("--start-up", action="store_true", help="times of whole processes and peak memory, not rates")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("-r", "--repetitions", type=int, default=3, help="samples in a round; ik's first is cold")
    parser.add_argument("--chart", type=Path, help="an SVG file to write, of the ratios to the last peer")
    arguments = parser.parse_args()
    if not (arguments.llama or arguments.ik):
        parser.error("give --llama or --ik")
    if arguments.rounds < 1 or not (arguments.generated or any(arguments.prompts)):
        parser.error("there is nothing to time")
    paths = [program.path for program in list_programs(arguments)]
    for path in paths + (arguments.models or [arguments.build / "keepquant-synth"]):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    if arguments.chart and not arguments.chart.parent.is_dir():
        parser.error(f"{arguments.chart.parent} is not a folder")
    for name in ("build", "llama", "ik"):  # or a bare name would be looked for on the PATH
        setattr(arguments, name, getattr(arguments, name) and getattr(arguments, name).absolute())
    return arguments


def main() -> None:
    arguments = read_arguments()
    programs = list_programs(arguments)
    peers = list(dict.fromkeys(program.name for program in programs[1:]))
    titles = [OURS, *["Share of the ceiling"] * (not arguments.start_up)]
    titles += [title for peer in peers for title in (peer, "Ratio (range)")]
    print(f"| Model | Test | {' | '.join(titles)} |\n|---|---|{'--:|' * len(titles)}", flush=True)
    bars = []
    for name, model in each_model(arguments):
        measure = partial(time_start_up if arguments.start_up else time_rates, arguments, model)
        for test, figures in take_turns(programs, arguments.rounds, measure).items():
            cells, ratio = summarize(figures, less_is_better=arguments.start_up)
            print(f"| {name} | {test} | {' | '.join(cells)} |", flush=True)
            bars.append((f"{name}, {test}", ratio))
    if arguments.chart:
        arguments.chart.write_text(chart(bars, peers[-1]))


if __name__ == "__main__":
    main()
