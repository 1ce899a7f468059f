"""Times keepquant and llama.cpp on one GPU, in turns, on synthetic models, and prints the table of docs/benchmarks.md.

    python bench/compare_gpu.py SCRATCH_FOLDER --llama BUILD/bin --llama-cublas OTHER_BUILD/bin --chart docs/gpu.svg

The models take 51 GB in the scratch folder. llama.cpp's folder holds llama-bench and llama-batched-bench. A second
build, with GGML_CUDA_FORCE_CUBLAS, is tried on the prompts; it counts where it is faster, and is marked with *.
"""

import argparse
import json
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

from comparison import chart, output_of


@dataclass(frozen=True)
class Test:
    prompt: int = 0
    generated: int = 0
    depth: int = 0
    sequences: int = 1

    def name(self) -> str:
        name = f"pp{self.prompt}" if self.prompt else f"tg{self.generated}"
        return name + f" at {self.depth:,}" * bool(self.depth) + f", {self.sequences} sequences" * (self.sequences > 1)

    def flags(self) -> list[str]:
        sizes = {"-p": self.prompt, "-n": self.generated, "-d": self.depth, "-b": max(self.prompt, 512)}
        return [str(word) for pair in sizes.items() for word in pair]


PROMPT, LONG_PROMPT, DECODE = Test(prompt=512), Test(prompt=4096), Test(generated=128)
DEEP = [Test(generated=128, depth=32768), Test(prompt=512, depth=32768)]
BATCHED = [Test(generated=32, sequences=count) for count in (8, 32)]
MODELS = {
    ("27B", "Q4_K_M"): [DECODE, PROMPT, LONG_PROMPT, *DEEP, *BATCHED],
    ("27B", "IQ3_XXS"): [DECODE, PROMPT],
    ("35B-A3B", "IQ4_XS"): [DECODE, PROMPT, LONG_PROMPT],
    ("4B", "Q4_K_M"): [DECODE, PROMPT],
    ("0.8B", "Q4_K_M"): [DECODE, PROMPT],
}


@dataclass(frozen=True)
class Row:
    model: str
    test: Test
    ours: float
    share: str
    theirs: float | None


def time_ours(arguments: argparse.Namespace, model: str, test: Test) -> tuple[float, str]:
    """The median rate, and its share of the ceiling."""
    flags = ["-m", model, "--device", arguments.device, "-npl", test.sequences, "-r", arguments.repetitions]
    row = output_of(arguments.build / "keepquant", "bench", *flags, *test.flags()).splitlines()[-1]
    *_, rate, share, _ = (cell.strip() for cell in row.split("|"))
    return float(re.split(r"\s", rate)[0]), share


def time_theirs(arguments: argparse.Namespace, programs: Path, model: str, test: Test) -> float:
    flags = ["-m", model, "-fa", "on", "-ngl", 99]
    if test.sequences == 1:
        flags += ["-ub", max(test.prompt, 512), "-r", arguments.repetitions, "-o", "json", *test.flags()]
        (row,) = json.loads(output_of(programs / "llama-bench", *flags))
        return float(statistics.median(row["samples_ts"]))
    counts = ",".join([str(test.sequences)] * arguments.repetitions)
    flags += ["-c", 256 * test.sequences, "-npp", 1, "-ntg", test.generated, "-npl", counts, "--output-format", "jsonl"]
    lines = output_of(programs / "llama-batched-bench", *flags).splitlines()
    return float(statistics.median(json.loads(line)["speed_tg"] for line in lines if line.startswith("{")))


def time_best_build(arguments: argparse.Namespace, model: str, test: Test) -> tuple[float, str]:
    """The rate of llama.cpp's faster build, and its mark."""
    rates = [(time_theirs(arguments, arguments.llama, model, test), "")]
    if test.prompt and arguments.llama_cublas:
        rates.append((time_theirs(arguments, arguments.llama_cublas, model, test), "*"))
    return max(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path, help="where the synthetic models are written")
    parser.add_argument("--build", type=Path, default=Path(__file__).parent.parent / "build")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--llama-cublas", type=Path, help="the same, built with GGML_CUDA_FORCE_CUBLAS")
    parser.add_argument("--chart", type=Path, help="an SVG file to write; it needs --llama")
    parser.add_argument("-r", "--repetitions", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.chart and not arguments.llama:
        parser.error("--chart needs --llama")
    arguments.scratch.mkdir(parents=True, exist_ok=True)

    rows = []
    print("| Model | Test | keepquant | Share of the ceiling | llama.cpp | Ratio |\n|---|---|--:|---|--:|--:|")
    for (preset, mix), tests in MODELS.items():
        path = arguments.scratch / f"{preset}-{mix}.gguf"
        model = output_of(arguments.build / "keepquant-synth", preset, path, "--mix", mix, "--shards", 16).strip()
        for test in tests:
            ours, share = time_ours(arguments, model, test)
            theirs, mark = time_best_build(arguments, model, test) if arguments.llama else (None, "")
            rows.append(Row(f"{preset} {mix}", test, ours, share, theirs))
            peer = f"{theirs:,.0f}{mark} | {ours / theirs:.2f}" if theirs else " | "
            print(f"| {preset} {mix} | {test.name()} | {ours:,.0f} | {share} | {peer} |", flush=True)
    if arguments.chart:
        ratios = [(f"{row.model}, {row.test.name()}", row.ours / row.theirs) for row in rows if row.theirs]
        arguments.chart.write_text(chart(ratios, "llama.cpp"))


if __name__ == "__main__":
    main()
