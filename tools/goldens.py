"""Regenerates tests/data/ggml from an installed ggml. tests/test_goldens.c reads the files and gives their layout.

    KEEPQUANT_LLAMA=PREFIX python tools/goldens.py SmolLM2-135M-Instruct/model.safetensors

PREFIX has libggml-base.so and libggml-cpu.so under lib or bin, built without contraction (see docs/testing.md).
"""

import argparse
import ctypes
import itertools
import json
import os
import sys
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

COLUMNS = 1536
SHOWN = 256  # decoded weights that are stored for each row; a digest stands for the rest
NOISE_WEIGHTS = 1 << 19
REAL_ROWS = [(0, 0), (11, 507), (29, 100)]  # layer, and row of its down projection

# Each weight type, and the type that its dot takes.
TYPES = {
    **dict.fromkeys(["q4_0", "q5_0", "q8_0", "q1_0", "q2_0", "iq4_nl", "mxfp4", "nvfp4"], "q8_0"),
    **dict.fromkeys(["q4_1", "q5_1"], "q8_1"),
    **dict.fromkeys(["q2_K", "q3_K", "q4_K", "q5_K", "q6_K", "tq1_0", "tq2_0", "iq1_s", "iq1_m"], "q8_K"),
    **dict.fromkeys(["iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_xs"], "q8_K"),
}


def pointer(array: NDArray[Any]) -> c_void_p:
    return c_void_p(array.ctypes.data)


class Ggml:
    def __init__(self, prefix: Path) -> None:
        folder = prefix / "lib" if (prefix / "lib/libggml-base.so").exists() else prefix / "bin"
        self.base = ctypes.CDLL(str(folder / "libggml-base.so"))
        self.cpu = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self.base.ggml_row_size.restype = c_size_t
        self.base.ggml_version.restype = self.base.ggml_type_name.restype = c_char_p
        self.cpu.ggml_cpu_init()

    def has(self, name: str) -> bool:
        return hasattr(self.base, f"dequantize_row_{name}")

    def id(self, name: str) -> int:
        """Only for a type that this ggml has: it aborts on an id past its last."""
        return next(id for id in itertools.count() if self.base.ggml_type_name(id) == name.encode())

    def block_weights(self, name: str) -> int:
        return int(self.base.ggml_blck_size(self.id(name)))

    def size(self, name: str, weights: int) -> int:
        return int(self.base.ggml_row_size(self.id(name), c_int64(weights)))

    def quantize_weights(self, name: str, row: Floats) -> Bytes:
        blocks = np.zeros(self.size(name, row.size), np.uint8)
        importance = np.ones_like(row)
        start, rows, columns = c_int64(0), c_int64(1), c_int64(row.size)
        self.base.ggml_quantize_chunk(
            self.id(name), pointer(row), pointer(blocks), start, rows, columns, pointer(importance)
        )
        return blocks

    def quantize_activations(self, name: str, row: Floats) -> Bytes:
        blocks = np.zeros(self.size(name, row.size), np.uint8)
        self.base[f"quantize_row_{name}_ref"](pointer(row), pointer(blocks), c_int64(row.size))
        return blocks

    def decode(self, name: str, blocks: Bytes, weights: int) -> Floats:
        floats = np.empty(weights, np.float32)
        self.base[f"dequantize_row_{name}"](pointer(blocks), pointer(floats), c_int64(weights))
        return floats

    def dot(self, name: str, blocks: Bytes, activations: Bytes) -> float:
        # Where a machine has no vector version, the generic function takes the plain name.
        symbol = f"ggml_vec_dot_{name}_{TYPES[name]}"
        function = self.cpu[f"{symbol}_generic" if hasattr(self.cpu, f"{symbol}_generic") else symbol]
        result, unused = np.zeros(1, np.float32), c_size_t(0)
        function(c_int(COLUMNS), pointer(result), unused, pointer(blocks), unused, pointer(activations), unused, 1)
        return float(result[0])


def noise(seed: int, size: int) -> Bytes:
    """The bytes of SplitMix64, as src/base/random.h gives them."""
    z = np.uint64(seed) + np.arange(1, -(-size // 8) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.frombuffer(z ^ z >> np.uint64(31), np.uint8, size)


def digest(floats: Floats) -> bytes:
    """FNV-1a 64, with every NaN canonical."""
    value = 0xCBF29CE484222325
    for byte in np.where(np.isnan(floats), np.uint32(0x7FC00000), floats.view(np.uint32)).tobytes():
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value.to_bytes(8, "little")


def read_bf16(path: Path, tensor: str, first: int) -> Floats:
    """COLUMNS elements of a tensor in a safetensors file."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[tensor]
        if entry["dtype"] != "BF16":
            sys.exit(f"{tensor} is {entry['dtype']}, not BF16")
        file.seek(entry["data_offsets"][0] + 2 * first, os.SEEK_CUR)
        return (np.frombuffer(file.read(2 * COLUMNS), np.uint16).astype(np.uint32) << 16).view(np.float32)


def make_inputs(checkpoint: Path) -> Floats:
    """Rows on which ggml's quantizers stay finite, with ties, zero blocks, and factors that are subnormal in f16."""
    x = (noise(1, 4 * COLUMNS * 7).view(np.int32) / 2**31).reshape(7, COLUMNS)
    index = np.arange(COLUMNS)
    rows = [
        read_bf16(checkpoint, "model.embed_tokens.weight", 576 * 1000),
        x[0] + x[1] + x[2],
        np.where(index % 61 == 7, 300 * x[3], x[3]),
        np.where(index % 32 == 5, 127, np.trunc(x[4] * 126) + 0.5),
        np.clip(x[5] * 2, -1.5, 1.5) * (index // 256 != 2) * (index // 32 % 5 != 1),
        x[6] * 2.0 ** (10 - index // 32),
    ]
    return np.array(rows, np.float32)


def random_blocks(ggml: Ggml, name: str) -> Iterator[Bytes]:
    """Blocks of random bytes whose weights are of an ordinary size. They reach codes that quantizers rarely choose."""
    weights = ggml.block_weights(name)
    for seed in range(1000, sys.maxsize):
        block = noise(seed, ggml.size(name, weights))
        if 0.25 < np.abs(ggml.decode(name, block, weights)).max() < 256:
            yield block


def make_type(ggml: Ggml, name: str, real: list[Floats], inputs: Floats) -> bytes:
    blocks = random_blocks(ggml, name)
    rows = [ggml.quantize_weights(name, row) for row in real]
    rows.append(np.concatenate([next(blocks) for _ in range(COLUMNS // ggml.block_weights(name))]))
    decoded = np.array([ggml.decode(name, row, COLUMNS) for row in rows])
    activations = [ggml.quantize_activations(TYPES[name], row) for row in inputs]
    dots = np.array([[ggml.dot(name, row, token) for row in rows] for token in activations], np.float32)
    any_bytes = ggml.decode(name, noise(ggml.id(name), ggml.size(name, NOISE_WEIGHTS)), NOISE_WEIGHTS)
    arrays = [decoded[:, :SHOWN], dots, *rows]
    return digest(decoded) + digest(any_bytes) + b"".join(array.tobytes() for array in arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).parent.parent / "tests/data/ggml")
    arguments = parser.parse_args()
    if "KEEPQUANT_LLAMA" not in os.environ:
        parser.error("KEEPQUANT_LLAMA must name the folder that ggml is installed in")
    ggml = Ggml(Path(os.environ["KEEPQUANT_LLAMA"]))
    print("ggml", ggml.base.ggml_version().decode())

    real = [
        read_bf16(arguments.checkpoint, f"model.layers.{layer}.mlp.down_proj.weight", row * COLUMNS)
        for layer, row in REAL_ROWS
    ]
    inputs = make_inputs(arguments.checkpoint)
    quantized = [ggml.quantize_activations(name, inputs.ravel()) for name in ("q8_K", "q8_0", "q8_1")]
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "activations.bin").write_bytes(inputs.tobytes() + np.concatenate(quantized).tobytes())
    for name in TYPES:
        if ggml.has(name):
            (arguments.output / f"{name.upper()}.bin").write_bytes(make_type(ggml, name, real, inputs))
        else:
            print(f"this ggml lacks {name.upper()}, whose file is left as it was")


if __name__ == "__main__":
    main()
