"""Quantized matrices: the kernels alone."""

import math
import sys
from collections.abc import Iterable
from typing import Any, Protocol, TypeVar

from ._device import Device, as_device
from ._dlpack import Array, borrow, place_of
from ._library import Handle, check, create, ffi, lib

INPUTS = {"float32": lib.KQ_F32, "float16": lib.KQ_F16, "bfloat16": lib.KQ_BF16}
ArrayT = TypeVar("ArrayT", bound=Array)


class GGUFTensor(Protocol):
    """A tensor as the gguf package's reader gives it."""

    @property
    def tensor_type(self) -> int: ...
    @property
    def shape(self) -> Iterable[int]: ...
    @property
    def data(self) -> Any: ...


def torch_of(array: object) -> Any:
    """PyTorch if the array is its own, or else None. It is never imported here."""
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(array, torch.Tensor) else None


def new_output(like: Any, shape: tuple[int, ...]) -> Any:
    library = torch_of(like) or like.__array_namespace__()
    return library.empty(shape, dtype=library.float32, device=like.device)


def current_stream(array: Any) -> int:
    if not (torch := torch_of(array)):
        raise TypeError("a GPU array that is not PyTorch's needs a stream")
    return int(torch.cuda.current_stream(array.device).cuda_stream)


class Matrix:
    """GGUF blocks, copied to a device and kept quantized there. The keywords are kq_matrix_shape's fields."""

    def __init__(
        self,
        blocks: Any,
        device: Device | str = "auto",
        *,
        type: int,
        columns: int,
        rows: int,
        experts: int = 0,
        max_tokens: int = 0,
        max_slots: int = 0,
    ) -> None:
        self.device = device = as_device(device)
        self._columns, self._rows = columns, rows
        fields = dict(
            type=type, columns=columns, rows=rows, experts=experts, max_tokens=max_tokens, max_slots=max_slots
        )
        with ffi.from_buffer(blocks) as data, device._lock:
            shape = ffi.new("kq_matrix_shape *", fields)
            matrix = create(lib.kq_matrix_create, device._handle.pointer, shape, data, len(data))
        self._handle = Handle(matrix, lib.kq_matrix_free, device._handle, lock=device._lock)

    @classmethod
    def from_gguf(
        cls, tensor: GGUFTensor, device: Device | str = "auto", *, max_tokens: int = 0, max_slots: int = 0
    ) -> "Matrix":
        """Takes one of `gguf.GGUFReader(path).tensors`. One with three dimensions is a stack of experts."""
        shape = dict(zip(("columns", "rows", "experts"), map(int, tensor.shape), strict=False))
        limits = dict(max_tokens=max_tokens, max_slots=max_slots)
        return cls(tensor.data, device, type=tensor.tensor_type, **{"rows": 1, **shape}, **limits)

    def multiply(
        self, x: ArrayT, out: ArrayT | None = None, *, expert_ids: Array | None = None, stream: int | None = None
    ) -> ArrayT:
        """Gives `x @ W.T` in float32: [..., columns] becomes [..., rows]. No array is copied on the matrix's device.

        A stack takes `expert_ids` of int32 [..., slots], and gives [..., slots, rows]. Its x is [..., columns], or
        [..., slots, columns] for one input to each slot.

        With GPU arrays the work is only queued on `stream`, which for PyTorch's is by default the current one.
        """
        result: ArrayT
        result, args, _borrowed = self._arguments(x, out, expert_ids, stream)
        with self.device._lock:
            check(lib.kq_matrix_multiply(self._handle.pointer, args))
        return result

    def check(self, stream: int = 0) -> None:
        """Waits for `stream`, and raises if a product of GPU arrays met a bad expert id since the last check."""
        with self.device._lock:
            check(lib.kq_matrix_check(self._handle.pointer, ffi.cast("void *", stream)))

    def _arguments(self, x: Array, out: Any, expert_ids: Array | None, stream: int | None) -> tuple[Any, Any, object]:
        """The output, a kq_product_args, and what keeps its pointers valid. C sees no shapes: they are checked here."""
        place = place_of(x)
        if place and place != self.device.name:
            raise ValueError(f"x is on {place}, but the matrix is on {self.device.name}")
        for name, other in ("out", out), ("expert_ids", expert_ids):
            if other is not None and place_of(other) != place:
                raise ValueError(f"{name} is on {place_of(other) or 'the host'}, but x is on {place or 'the host'}")
        if place and stream is None:
            stream = current_stream(x)
        source, ids = borrow("x", x, place, INPUTS), None
        if source.shape[-1] != self._columns:
            raise ValueError(f"x has {source.shape[-1]} columns, but the matrix has {self._columns}")
        args = ffi.new("kq_product_args *")
        leading = tokens = source.shape[:-1]
        if expert_ids is not None:
            ids = borrow("expert_ids", expert_ids, place, ["int32"])
            tokens, slots = ids.shape[:-1], ids.shape[-1]
            if leading not in (tokens, ids.shape) or ids.stride != slots or not slots:
                raise ValueError(f"expert_ids of shape {ids.shape} must be contiguous, and suit x of {source.shape}")
            args.expert_ids, args.slots = ffi.cast("int32_t *", ids.data), slots
            args.input_per_slot, leading = leading == ids.shape, ids.shape
        shape = (*leading, self._rows)
        out = new_output(x, shape) if out is None else out
        target = borrow("out", out, place, ["float32"], written=True)
        if target.shape != shape:
            raise ValueError(f"out has the shape {target.shape}, but the product has {shape}")
        args.tokens = math.prod(tokens)
        args.input, args.input_element, args.input_stride = source.data, INPUTS[source.element], source.stride
        args.output, args.output_stride = ffi.cast("float *", target.data), target.stride
        args.on_device, args.stream = bool(place), ffi.cast("void *", stream or 0)
        return out, args, (source, ids, target)
