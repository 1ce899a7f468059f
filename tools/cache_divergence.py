"""Measures how far an 8-bit cache moves a model's predictions, in keepquant and in llama.cpp.

The text is cut into chunks, and each is scored over its second half, as `keepquant perplexity` does. KEEPQUANT_LLAMA
is as for llama_battery.py.
"""

import json
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from llama_battery import llama_model, log_probabilities, parser_with_model, server_for
from numpy.typing import NDArray

Arm = tuple[str, int]  # an engine, and its cache's bits
OURS_8, OURS_16, LLAMA_8, LLAMA_16 = ("keepquant", 8), ("keepquant", 16), ("llama.cpp", 8), ("llama.cpp", 16)
PAIRS = [(OURS_8, OURS_16), (LLAMA_8, LLAMA_16), (LLAMA_8, OURS_16), (LLAMA_16, OURS_16)]  # an arm, and its base


def divergences(
    keepquant: Path, server: Path, model: Path, chunks: list[list[int]]
) -> dict[tuple[Arm, Arm], NDArray[np.float64]]:
    """For each of PAIRS, the KL divergence at every scored token."""

    def logits(engine: str, bits: int, chunk: list[int]) -> NDArray[np.float32]:
        if engine == "llama.cpp":
            with llama_model(server, model, len(chunk), bits) as feed:
                return feed(0, chunk)
        with tempfile.NamedTemporaryFile() as output:
            flags = ["--cache-bits", str(bits), "--ids", ",".join(map(str, chunk)), "-o", output.name]
            subprocess.run([keepquant, "logits", "-m", model, *flags], check=True, stdout=subprocess.DEVNULL)
            return np.fromfile(output.name, "<f4").reshape(len(chunk), -1)

    found = defaultdict(list)
    for chunk in chunks:
        arms = (OURS_8, OURS_16, LLAMA_8, LLAMA_16)
        rows = {arm: log_probabilities(logits(*arm, chunk)[len(chunk) // 2 :]) for arm in arms}
        for arm, base in PAIRS:
            found[arm, base].append((np.exp(rows[base]) * (rows[base] - rows[arm])).sum(1))
    return {pair: np.concatenate(parts) for pair, parts in found.items()}


def main() -> None:
    parser = parser_with_model(__doc__)
    parser.add_argument("-f", "--file", type=Path, required=True)
    parser.add_argument("-c", "--context", type=int, default=512, help="tokens in a chunk")
    args = parser.parse_args()

    ids = json.loads(subprocess.check_output([args.keepquant, "tokenize", "-m", args.model, "-f", args.file]))
    chunks = [ids[end - args.context : end] for end in range(args.context, len(ids) + 1, args.context)]
    if not chunks:
        parser.error(f"the text has {len(ids)} tokens, fewer than one chunk")
    with server_for(parser) as server:
        found = divergences(args.keepquant, server, args.model, chunks)
    print("| Arm | Base | Mean KL divergence x 1e6 | Standard error | Median |\n|---|---|--:|--:|--:|")
    for pair, each in found.items():
        names = [f"{engine}, {bits} bits" for engine, bits in pair]
        figures = each.mean(), each.std() / np.sqrt(len(each)), np.median(each)
        print("|", " | ".join([*names, *(f"{1e6 * figure:.1f}" for figure in figures)]), "|")


if __name__ == "__main__":
    main()
