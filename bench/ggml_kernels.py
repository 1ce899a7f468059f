"""Times ggml's mul_mat and mul_mat_id on the cases of a keepquant kernel benchmark, and prints the two side by side.

    build/keepquant bench --kernels --device cuda -o json > ours.json
    python bench/ggml_kernels.py LLAMA_BUILD/bin ours.json --device CUDA0

The method is kq_matrix_time's: one graph of many products of f32 activations, with the weights rotated through 400 MiB
and each token routed to distinct random experts. On the CPU, ggml repacks the weights where llama.cpp would.
"""

import argparse
import ctypes
import itertools
import json
import math
import os
import statistics
import sys
import time
from contextlib import ExitStack
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROTATED_BYTES = 400 << 20
ACCELERATOR_OPS, ACCELERATOR_PASSES, MOST_PASSES, ENOUGH_SECONDS = 256, 5, 15, 0.2
DISTINCT_ROWS = 32  # quantizing is slow, so the rows repeat
F32, I32, USAGE_WEIGHTS, LOG_WARNING = 0, 26, 1, 3


class InitParams(ctypes.Structure):
    _fields_ = [("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)]


P = c_void_p
LOG_FUNCTION = ctypes.CFUNCTYPE(None, c_int, c_char_p, P)
SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "init": (P, InitParams),
    "free": (None, P),
    "log_set": (None, LOG_FUNCTION, P),
    "graph_n_nodes": (c_int, P),
    "type_name": (c_char_p, c_int),
    "row_size": (c_size_t, c_int, c_int64),
    "quantize_chunk": (c_size_t, c_int, P, P, c_int64, c_int64, c_int64, P),
    "new_tensor_3d": (P, P, c_int, c_int64, c_int64, c_int64),
    "mul_mat": (P, P, P, P),
    "mul_mat_id": (P, P, P, P, P),
    "new_graph_custom": (P, P, c_size_t, c_bool),
    "build_forward_expand": (None, P, P),
    "get_data": (P, P),
    "backend_load_all_from_path": (None, c_char_p),
    "backend_dev_by_name": (P, c_char_p),
    "backend_dev_init": (P, P, c_char_p),
    "backend_dev_backend_reg": (P, P),
    "backend_dev_buffer_type": (P, P),
    "backend_dev_supports_op": (c_bool, P, P),
    "backend_reg_get_proc_address": (P, P, c_char_p),
    "backend_alloc_ctx_tensors_from_buft": (P, P, P),
    "backend_buffer_set_usage": (None, P, c_int),
    "backend_buffer_free": (None, P),
    "backend_tensor_alloc": (c_int, P, P, P),
    "backend_tensor_set": (None, P, P, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, P, P),
}


def log_warnings(level: int, text: bytes, user: None) -> None:
    if level >= LOG_WARNING:
        sys.stderr.buffer.write(text)


@dataclass
class Case:
    type: str
    rows: int
    columns: int
    experts: int  # 0 for a plain matrix
    slots: int
    tokens: int
    seconds: float


class Ggml:
    def __init__(self, folder: Path, device: str, threads: int) -> None:
        self.library = ctypes.CDLL(str(folder / "libggml.so"))
        self.call: dict[str, Any] = {name: self.library[f"ggml_{name}"] for name in SIGNATURES}
        for name, (result, *arguments) in SIGNATURES.items():
            self.call[name].restype, self.call[name].argtypes = result, arguments
        self.logger = LOG_FUNCTION(log_warnings)  # kept alive
        self.log_set(self.logger, None)
        if not self.backend_dev_by_name(device.encode()):
            self.backend_load_all_from_path(os.fsencode(folder))
        self.device = self.backend_dev_by_name(device.encode())
        if not self.device:
            raise SystemExit(f"the ggml in {folder} has no device {device}")
        self.backend = self.backend_dev_init(self.device, None)
        self.plain_buffers = self.backend_dev_buffer_type(self.device)
        self.weight_buffers = [self.plain_buffers]
        self.is_cpu = device == "CPU"
        if self.is_cpu:
            self.extension("set_n_threads", None, P, c_int)(self.backend, threads)
            extra = self.extension("dev_get_extra_bufts", ctypes.POINTER(P), P)(self.device)
            self.weight_buffers[:0] = itertools.takewhile(bool, extra)

    def __getattr__(self, name: str) -> Any:
        return self.call[name]

    def extension(self, name: str, *signature: Any) -> Any:
        registry = self.backend_dev_backend_reg(self.device)
        address = self.backend_reg_get_proc_address(registry, f"ggml_backend_{name}".encode())
        return ctypes.CFUNCTYPE(*signature)(address)

    def find_type(self, name: str) -> int | None:
        """ggml aborts on an id past its last, so the search starts only for a type that it has."""
        spelled = name.lower().replace("_k", "_K")
        if name not in ("F32", "F16", "BF16") and not hasattr(self.library, f"dequantize_row_{spelled}"):
            return None
        return next(id for id in itertools.count() if self.type_name(id) == spelled.encode())

    def context(self, cleanup: ExitStack) -> int:
        context: int = self.init(InitParams(64 << 20, None, True))
        cleanup.callback(self.free, context)
        return context

    def allocate(self, cleanup: ExitStack, context: int, buffer_type: int) -> int:
        buffer: int = self.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
        if not buffer:
            raise SystemExit("ggml is out of memory")
        cleanup.callback(self.backend_buffer_free, buffer)
        return buffer

    def fill(self, tensor: int, array: NDArray[Any]) -> None:
        self.backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)


def random_weights(ggml: Ggml, type_id: int, case: Case) -> NDArray[np.uint8]:
    floats = np.random.default_rng(1).standard_normal((DISTINCT_ROWS, case.columns), np.float32) / 50
    importance = np.ones(case.columns, np.float32)
    rows = np.empty((DISTINCT_ROWS, ggml.row_size(type_id, case.columns)), np.uint8)
    ggml.quantize_chunk(type_id, floats.ctypes.data, rows.ctypes.data, 0, *floats.shape, importance.ctypes.data)
    return rows[np.arange(case.rows * max(case.experts, 1)) % DISTINCT_ROWS]


def build_graph(ggml: Ggml, cleanup: ExitStack, type_id: int, case: Case, weight_buffers: int) -> int | None:
    """None if ggml cannot run the product with its weights in that kind of buffer."""
    experts, slots = max(case.experts, 1), case.slots if case.experts else 1
    copies = math.ceil(ROTATED_BYTES / (ggml.row_size(type_id, case.columns) * case.rows * experts))
    rounds = max(math.ceil(experts / (case.tokens * slots)), 1 if ggml.is_cpu else math.ceil(ACCELERATOR_OPS / copies))

    weight_context, data_context, op_context = (ggml.context(cleanup) for _ in range(3))
    weights = [ggml.new_tensor_3d(weight_context, type_id, case.columns, case.rows, experts) for _ in range(copies)]
    batch = (1, case.tokens) if case.experts else (case.tokens, 1)
    activations = ggml.new_tensor_3d(data_context, F32, case.columns, *batch)
    output = ggml.new_tensor_3d(data_context, F32, case.rows, slots, case.tokens)
    routes = [ggml.new_tensor_3d(data_context, I32, slots, case.tokens, 1) for _ in range(copies * rounds)]
    ggml.backend_buffer_set_usage(ggml.allocate(cleanup, weight_context, weight_buffers), USAGE_WEIGHTS)
    data_buffer = ggml.allocate(cleanup, data_context, ggml.plain_buffers)

    graph: int = ggml.new_graph_custom(op_context, 4 * len(routes) + 8, False)
    random = np.random.default_rng(2)
    for weight, ids in zip(itertools.cycle(weights), routes):
        if case.experts:
            ggml.fill(ids, random.random((case.tokens, experts)).argsort()[:, :slots].astype(np.int32))
            product = ggml.mul_mat_id(op_context, weight, activations, ids)
        else:
            product = ggml.mul_mat(op_context, weight, activations)
        if not ggml.backend_dev_supports_op(ggml.device, product):
            return None
        ggml.backend_tensor_alloc(data_buffer, product, ggml.get_data(output))
        ggml.build_forward_expand(graph, product)

    ggml.fill(activations, random.standard_normal((case.tokens, case.columns), np.float32))
    blocks = random_weights(ggml, type_id, case)
    for weight in weights:
        ggml.fill(weight, blocks)
    return graph


def time_case(ggml: Ggml, case: Case) -> float | None:
    """Seconds for one product, or None if ggml cannot run it."""
    type_id = ggml.find_type(case.type)
    if type_id is None:
        return None
    for weight_buffers in ggml.weight_buffers:
        with ExitStack() as cleanup:
            graph = build_graph(ggml, cleanup, type_id, case, weight_buffers)
            if not graph:
                continue
            least = 1 if ggml.is_cpu else ACCELERATOR_PASSES
            passes: list[float] = []
            while len(passes) < least or (len(passes) < MOST_PASSES and sum(passes) < ENOUGH_SECONDS):
                start = time.perf_counter()
                if ggml.backend_graph_compute(ggml.backend, graph):
                    raise SystemExit(f"ggml failed on {case}")
                passes.append(time.perf_counter() - start)
            return statistics.median(passes) / int(ggml.graph_n_nodes(graph))
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", type=Path, help="the folder of libggml.so")
    parser.add_argument("ours", type=argparse.FileType(), help="keepquant's JSON, or - for standard input")
    parser.add_argument("--device", default="CPU", help="as ggml names it: CPU (the default), CUDA0")
    parser.add_argument("-t", "--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    cases = [Case(**{key: row[key] for key in Case.__annotations__}) for row in json.load(arguments.ours)]
    ggml = Ggml(arguments.library, arguments.device, arguments.threads)

    print("| format | shape | tokens | keepquant us | ggml us | speed-up |\n|---|---|--:|--:|--:|--:|")
    for case in cases:
        seconds = time_case(ggml, case)
        shape = f"{case.rows}x{case.columns}" + (f", {case.slots} of {case.experts}" if case.experts else "")
        theirs = f"{seconds * 1e6:.1f} | {seconds / case.seconds:.2f}" if seconds else "no kernel | "
        print(f"| {case.type} | {shape} | {case.tokens} | {case.seconds * 1e6:.1f} | {theirs} |", flush=True)


if __name__ == "__main__":
    main()
