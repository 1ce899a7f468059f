"""Measures fixed-point attention against f64 on real models' activations, beside llama.cpp's f16 and q8_0 caches.

The fixed-point side is the library's own reference kernel and balance. Needs torch, transformers and a C compiler.
"""

# mypy: disable-error-code="import-not-found"

import argparse
import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

Array = NDArray[Any]
ROOT = Path(__file__).resolve().parent.parent
QUERY_STEP = 16  # every sixteenth position is scored
ARMS = {  # by the cache's bits: llama.cpp's cache alone, then with the rest of its rounding; then ours
    16: ["f16 cache", "f16 cache, queries and weights", "fixed point, no balance", "fixed point"],
    8: ["q8_0 cache", "q8_0 cache and queries", "8 bits, no balance", "8 bits"],
}


@dataclass(frozen=True)
class Projection:
    weight: Array  # [head][channel][column]
    bias: Array  # [head][channel]
    rows: Array  # [token][head][channel], before the head norm and RoPE
    head_norm: Array | None = None

    def scaled(self, factors: Array) -> "Projection":
        return Projection(self.weight * factors[:, None], self.bias * factors, self.rows * factors)

    def joined(self, size: int) -> "Projection":
        weight = self.weight.reshape(-1, size, self.weight.shape[-1])
        return Projection(weight, self.bias.reshape(-1, size), self.rows.reshape(len(self.rows), -1, size))


@dataclass(frozen=True)
class Layer:
    query: Projection
    key: Projection
    values: Array
    input_norm: Array
    rope_base: float | None
    context: int
    position_step: int = 1

    @property
    def size(self) -> int:
        return int(self.values.shape[-1])

    @property
    def rope_radians(self) -> Array:
        """For each pair, from one row to the next."""
        pairs = np.arange(self.size // 2 if self.rope_base else 0)
        return self.position_step * (self.rope_base or 1.0) ** (-2 * pairs / self.size)

    def prepared(self, projection: Projection) -> Array:
        """The rows after the head norm and half-split RoPE, as f32."""
        rows = projection.rows
        if projection.head_norm is not None:
            rows = rows / np.sqrt(np.mean(rows**2, -1, keepdims=True) + 1e-6) * projection.head_norm
        if self.rope_base:
            angles = np.arange(len(rows))[:, None, None] * self.rope_radians
            first, second = np.split(rows, 2, -1)
            cosine, sine = np.cos(angles), np.sin(angles)
            rows = np.concatenate([first * cosine - second * sine, first * sine + second * cosine], -1)
        return rows.astype(np.float32)


def capture(name: str, text: str, depth: int) -> list[Layer]:
    """Runs a Llama or GPT-2 model, and keeps what each attention layer is given."""
    model: Any = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, verbose=False).input_ids[: min(depth, model.config.max_position_embeddings)]
    states = model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    size = model.config.hidden_size // model.config.num_attention_heads

    def projection(weight: Any, bias: Any, rows: Any) -> Projection:
        return Projection(weight.numpy(), bias.numpy(), rows.numpy()).joined(size)

    def gpt2_parts(block: Any, state: Any) -> list[Projection]:
        linear, norm = block.attn.c_attn, block.ln_1
        bias = linear(norm.bias)  # the layer norm's bias acts as part of the projection's
        chunks = linear.weight.T.chunk(3), bias.chunk(3), linear(norm(state[0])).chunk(3, -1)
        return [projection(*part) for part in zip(*chunks, strict=True)]

    def llama_parts(block: Any, state: Any) -> list[Projection]:
        normed, linears = block.input_layernorm(state[0]), [getattr(block.self_attn, f"{x}_proj") for x in "qkv"]
        return [projection(x.weight, x(torch.zeros(x.in_features)), x(normed)) for x in linears]

    is_gpt2 = model.config.model_type == "gpt2"
    base = None if is_gpt2 else model.config.rope_parameters["rope_theta"]
    layers = []
    for block, state in zip(model.h if is_gpt2 else model.layers, states, strict=False):
        query, key, value = (gpt2_parts if is_gpt2 else llama_parts)(block, state)
        norm = block.ln_1 if is_gpt2 else block.input_layernorm
        layers.append(Layer(query, key, value.rows, norm.weight.numpy(), base, model.config.max_position_embeddings))
    return layers


def spikes(layer: Layer, height: float, rest: float, whole_pairs: bool) -> Array:
    """A vector that is `height` on the two slowest RoPE pairs, or on one channel of each."""
    vector = np.full((2, layer.size // 2), rest)
    vector[: 2 if whole_pairs else 1, -2:] = height
    return vector.reshape(-1)


def with_key_bias(layer: Layer) -> Layer:
    bias = spikes(layer, 300, 0, whole_pairs=False)
    return replace(layer, key=Projection(layer.key.weight, layer.key.bias + bias, layer.key.rows + bias))


def with_rescaled_pairs(layer: Layer) -> Layer:
    factors = spikes(layer, 100, 1, whole_pairs=True)
    return replace(layer, query=layer.query.scaled(1 / factors), key=layer.key.scaled(factors))


def with_both(layer: Layer) -> Layer:
    """Biased keys where the queries are small, so that the bias does little to the scores."""
    return with_key_bias(replace(layer, query=layer.query.scaled(spikes(layer, 0.01, 1, whole_pairs=True))))


def with_head_norms(layer: Layer, whole_pairs: bool) -> Layer:
    factors = spikes(layer, 50, 1, whole_pairs)
    query = replace(layer.query, head_norm=np.sqrt(np.mean(layer.query.rows**2)) / factors)
    key = replace(layer.key, head_norm=np.sqrt(np.mean(layer.key.rows**2)) * factors)
    return replace(layer, query=query, key=key)


def with_wide_heads(layer: Layer) -> Layer:
    values = layer.values.reshape(len(layer.values), -1, 256)
    return replace(layer, query=layer.query.joined(256), key=layer.key.joined(256), values=values)


Change = Callable[[Layer], Layer]
WITH_ROPE: dict[str, Change] = {
    "key biases of 300": with_key_bias,
    "the same, queries there / 100": with_both,
    "two pairs' keys x 100, queries / 100": with_rescaled_pairs,
    "head norms, two pairs' keys x 50, queries / 50": lambda layer: with_head_norms(layer, True),
    "the same on one channel of each pair": lambda layer: with_head_norms(layer, False),
    "the same, positions x 64": lambda layer: replace(with_head_norms(layer, False), position_step=64),
}
WITHOUT_ROPE: dict[str, Change] = {"heads joined to size 256": with_wide_heads}


class Shape(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("heads", "kv_heads", "head_size")]


def build_probe(build: Path) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "probe.so"
        includes = [f"-I{path}" for path in (ROOT / "include", ROOT / "src", build / "generated")]
        sources = [str(ROOT / "tools/attention_probe.c"), str(build / "libkeepquant.a")]
        subprocess.run(["cc", "-shared", "-fPIC", *includes, *sources, "-lm", "-o", str(library)], check=True)
        return ctypes.CDLL(str(library))


def floats(array: Array | None) -> Any:
    return None if array is None else np.ascontiguousarray(array, np.float32).ctypes.data_as(ctypes.c_void_p)


def half(array: Array) -> Array:
    return array.astype(np.float16).astype(np.float64)


def rotated_q8_0(array: Array, rotation_size: int) -> Array:
    """What llama.cpp's q8_0 cache keeps of vectors: it rounds blocks of 32 after a Hadamard rotation."""
    rotation = np.ones((1, 1))
    while len(rotation) < rotation_size:
        rotation = np.kron([[1, 1], [1, -1]], rotation) / np.sqrt(2)
    blocks = (array.reshape(-1, rotation_size) @ rotation).reshape(-1, 32)
    units = np.abs(blocks).max(1, keepdims=True) / 127
    kept: Array = (np.rint(blocks / units) * half(units)).reshape(-1, rotation_size) @ rotation
    return kept.reshape(array.shape)


def attend(queries: Array, keys: Array, values: Array, wanted: Array, half_weights: bool = False) -> Array:
    """Causal attention in f64, for the wanted positions."""
    shared = queries.shape[1] // keys.shape[1]
    keys, values = (np.repeat(x.astype(np.float64), shared, 1).transpose(1, 0, 2) for x in (keys, values))
    scores = queries[wanted].transpose(1, 0, 2) @ keys.transpose(0, 2, 1) / np.sqrt(keys.shape[-1])
    scores[:, np.flatnonzero(wanted)[:, None] < np.arange(len(wanted))] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    output: Array = (half(weights) if half_weights else weights) @ values / weights.sum(-1, keepdims=True)
    return output.transpose(1, 0, 2)


def errors(probe: ctypes.CDLL, layer: Layer, bits: int) -> list[float]:
    """Each arm's relative root mean square error, in units of 1e-4."""
    queries, keys, values = layer.prepared(layer.query), layer.prepared(layer.key), layer.values
    shape = Shape(queries.shape[1], keys.shape[1], layer.size)
    wanted = np.arange(len(keys)) % QUERY_STEP == QUERY_STEP - 1

    def fixed_point(balance: Array) -> Array:
        output = np.empty(queries.shape, np.float32)
        inputs = [*map(floats, (queries, keys, values, balance)), wanted.ctypes.data_as(ctypes.c_void_p)]
        if probe.probe_attention(shape, bits, len(keys), ctypes.c_float(layer.size**-0.5), *inputs, floats(output)):
            raise MemoryError
        return output.compress(wanted, 0)

    balance = np.empty(keys.shape[1:], np.float32)
    weights = [floats(x) for side in (layer.query, layer.key) for x in (side.weight, side.bias, side.head_norm)]
    steps = (np.minimum(layer.rope_radians / (2 * np.pi), 0.5) * 2**32).astype(np.uint32)
    rope = len(steps), steps.ctypes.data_as(ctypes.c_void_p) if bits == 8 else None, layer.context
    if probe.probe_balance(shape, len(layer.input_norm), *rope, floats(layer.input_norm), *weights, floats(balance)):
        raise MemoryError

    exact = attend(queries, keys, values, wanted)
    if bits == 8:
        rounded = rotated_q8_0(queries, layer.size), rotated_q8_0(keys, layer.size), rotated_q8_0(values, 64)
    else:
        rounded = half(queries), half(keys), half(values)
    outputs = [
        attend(queries, *rounded[1:], wanted),
        attend(*rounded, wanted, half_weights=bits == 16),
        fixed_point(np.ones_like(balance)),
        fixed_point(balance),
    ]
    return [float(1e4 * np.linalg.norm(output - exact) / np.linalg.norm(exact)) for output in outputs]


def cases(layers: list[Layer]) -> Iterator[tuple[str, Iterator[Layer]]]:
    yield "as it is", iter(layers)
    for name, change in (WITH_ROPE if layers[0].rope_base else WITHOUT_ROPE).items():
        yield name, map(change, layers)


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", default=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--depth", type=int, default=2048)
    parser.add_argument("--cache-bits", type=int, choices=ARMS, default=16)
    parser.add_argument("--by-layer", action="store_true", help="also print a row for each layer")
    args = parser.parse_args()

    probe = build_probe(args.build)
    arms = ARMS[args.cache_bits]
    print_row("Activations", *arms, f"Worst layer's ratio to the {arms[0]}")
    print_row("---", *["--:"] * (len(arms) + 1))
    for model in args.models:
        for case, layers in cases(capture(model, args.text.read_text(encoding="utf-8"), args.depth)):
            table = np.array([errors(probe, layer, args.cache_bits) for layer in layers])
            ratios = table[:, -1] / table[:, 0]
            print_row(f"{Path(model).name}, {case}", *(f"{x:.2f}" for x in table.mean(0)), f"{ratios.max():.2f}")
            for index, row in enumerate(table if args.by_layer else []):
                print_row(f"layer {index}", *(f"{x:.2f}" for x in row), f"{ratios[index]:.2f}")


if __name__ == "__main__":
    main()
