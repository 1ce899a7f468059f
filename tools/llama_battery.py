"""Runs llama.cpp through the battery, with the records and the figures of `keepquant battery`.

KEEPQUANT_LLAMA names an installed llama.cpp: the folder that holds its include/ and lib/. Needs a C compiler.
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

TOOLS = Path(__file__).resolve().parent
MAGIC, STEPS = b"KQB1", 16

Feed = Callable[[int, Sequence[int]], NDArray[np.float32]]


def integers(*values: int) -> bytes:
    return np.array(values, "<i4").tobytes()


def build_server(prefix: Path, folder: Path) -> Path:
    """Compiles against the installed header, because llama.cpp's structures change between versions."""
    program, lib = folder / "llama_logits", prefix.resolve() / "lib"
    compiler = ["cc", "-Wno-deprecated-declarations", f"-I{prefix / 'include'}", str(TOOLS / "llama_logits.c")]
    subprocess.run([*compiler, f"-L{lib}", f"-Wl,-rpath,{lib}", "-lllama", "-lggml", "-o", str(program)], check=True)
    return program


@contextmanager
def llama_model(server: Path, model: Path, context: int = 512, cache_bits: int = 16) -> Iterator[Feed]:
    """Gives a function from a position and the tokens there to their logits. Position 0 starts afresh."""
    with subprocess.Popen(
        [server, model, str(context), str(cache_bits)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:

        def exchange(request: bytes, size: int) -> bytes:
            assert process.stdin and process.stdout
            process.stdin.write(request)
            process.stdin.flush()
            answer = process.stdout.read(size)
            if len(answer) != size:
                raise RuntimeError(f"llama.cpp could not run {model}")
            return answer

        vocabulary = int.from_bytes(exchange(b"", 4), "little")

        def feed(position: int, tokens: Sequence[int]) -> NDArray[np.float32]:
            answer = exchange(integers(position, len(tokens), *tokens), 4 * vocabulary * len(tokens))
            return np.frombuffer(answer, np.float32).reshape(-1, vocabulary)

        yield feed


def continuation(feed: Feed, prompt: list[int], forced: Sequence[int] = ()) -> NDArray[np.float32]:
    """The logits of each step, going on from the forced tokens or else from the highest."""
    rows = [feed(0, prompt)[-1]]
    for step in range(STEPS - 1):
        rows.append(feed(len(prompt) + step, [forced[step] if forced else int(rows[-1].argmax())])[0])
    return np.array(rows)


def record(feed: Feed, prompts: list[list[int]]) -> bytes:
    parts = []
    for prompt in prompts:
        rows = continuation(feed, prompt)
        parts += [integers(len(prompt), *prompt, *rows.argmax(1)), rows.tobytes()]
    return b"".join([MAGIC, integers(rows.shape[1], len(prompts), STEPS), *parts])


def log_probabilities(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def judge(feed: Feed, oracle: bytes) -> dict[str, float]:
    if not oracle.startswith(MAGIC):
        raise ValueError("the oracle is not a battery record")
    vocabulary, count, _, rest = np.split(np.frombuffer(oracle, "<i4", offset=len(MAGIC)), [1, 2, 3])
    equal, gaps, divergences = 0, [], []
    for _ in range(count[0]):
        prompt, picks, logits, rest = np.split(rest[1:], np.cumsum([rest[0], STEPS, STEPS * vocabulary[0]]))
        exact = log_probabilities(logits.view("<f4").reshape(STEPS, -1))
        own = log_probabilities(continuation(feed, prompt.tolist(), picks.tolist()))
        equal += np.array_equal(own.argmax(1), picks)
        gaps.append(exact.max(1) - exact[range(STEPS), own.argmax(1)])
        divergences.append((np.exp(exact) * (exact - own)).sum(1))
    return {"strictly_equal": equal, "max_gap": float(np.max(gaps)), "kl_divergence": float(np.mean(divergences))}


def parser_with_model(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("-m", "--model", type=Path, required=True)
    parser.add_argument("--keepquant", type=Path, default=TOOLS.parent / "build/keepquant")
    return parser


@contextmanager
def server_for(parser: argparse.ArgumentParser) -> Iterator[Path]:
    if not (prefix := os.environ.get("KEEPQUANT_LLAMA")):
        parser.error("KEEPQUANT_LLAMA is not set")
    with tempfile.TemporaryDirectory() as folder:
        yield build_server(Path(prefix), Path(folder))


def main() -> None:
    parser = parser_with_model(__doc__)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--record", type=Path, help="write llama.cpp's answers here")
    task.add_argument("--oracle", type=Path, help="judge llama.cpp by this record")
    args = parser.parse_args()

    with server_for(parser) as server, llama_model(server, args.model) as feed:
        if args.oracle:
            print(json.dumps(judge(feed, args.oracle.read_bytes())))
        else:
            prompts = subprocess.check_output([args.keepquant, "battery", "-m", args.model, "--prompts"])
            args.record.write_bytes(record(feed, json.loads(prompts)))


if __name__ == "__main__":
    main()
