"""Times Matrix.multiply against a loop in C that calls kq_matrix_multiply with the same arguments.

It needs the keepquant package, PyTorch and a C compiler. It prints microseconds for each product, as the median of
interleaved rounds. On a GPU a round ends when its last product does.
"""

import argparse
import ctypes
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keepquant
import numpy as np
import torch
from keepquant._library import ffi, lib

LOOP = """int repeat(int (*multiply)(void *, void *), void *matrix, void *args, int count) {
    int status = 0;
    while (count-- && !status) status = multiply(matrix, args);
    return status;
}"""
Q4_K, BLOCK_WEIGHTS, BLOCK_BYTES = 12, 256, 144
CASES = [(64, 256, 1), (17408, 5120, 1), (17408, 5120, 64)]  # rows, columns, tokens
ROUNDS, ROUND_SECONDS = 15, 0.02


def compile_loop() -> Any:
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", file.name], input=LOOP, text=True, check=True
        )
        return ctypes.CDLL(file.name).repeat


def random_matrix(device: keepquant.Device, rows: int, columns: int) -> keepquant.Matrix:
    blocks = np.random.default_rng(1).integers(0, 256, (rows * columns // BLOCK_WEIGHTS, BLOCK_BYTES), np.uint8)
    blocks[:, :4] = np.full(2, 1e-3, np.float16).view(np.uint8)
    return keepquant.Matrix(blocks, device, type=Q4_K, columns=columns, rows=rows)


def compare(repeat: Any, matrix: keepquant.Matrix, x: Any) -> list[float]:
    out, args, _borrowed = matrix._arguments(x, None, None, None)
    call = [
        ctypes.c_void_p(int(ffi.cast("uintptr_t", p))) for p in (lib.kq_matrix_multiply, matrix._handle.pointer, args)
    ]

    def from_c(count: int) -> None:
        if repeat(*call, count):
            raise RuntimeError("the product failed")

    def from_python(count: int) -> None:
        for _ in range(count):
            matrix.multiply(x, out)

    def seconds(loop: Callable[[int], None], count: int) -> float:
        start = time.perf_counter()
        loop(count)
        matrix.check()
        return (time.perf_counter() - start) / count

    seconds(from_python, 2)
    count = max(2, int(ROUND_SECONDS / seconds(from_python, 4)))
    rounds = [(seconds(from_c, count), seconds(from_python, count)) for _ in range(ROUNDS)]
    return [1e6 * statistics.median(arm) for arm in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("-t", "--threads", type=int, default=0)
    options = parser.parse_args()
    device, repeat = keepquant.Device(options.device, options.threads), compile_loop()
    print(
        f"{device.name}: {device.description}\n\n| Q4_K matrix | Tokens | Arrays | C | Python |\n|---|--:|---|--:|--:|"
    )
    for rows, columns, tokens in CASES:
        matrix, x = random_matrix(device, rows, columns), torch.randn(tokens, columns, device=options.device)
        for name, array in {"PyTorch": x, **({} if x.is_cuda else {"NumPy": x.numpy()})}.items():
            c, python = compare(repeat, matrix, array)
            print(f"| {rows} x {columns} | {tokens} | {name} | {c:.1f} | {python:.1f} |")


if __name__ == "__main__":
    main()
