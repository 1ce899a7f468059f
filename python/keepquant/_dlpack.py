"""Borrows an array's memory through DLPack, and describes it as the rows that keepquant.h takes."""

import ctypes
import math
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from ._library import ffi

# The start of DLPack's structures, which its ABI fixes for all of version 1.
ffi.cdef("""
    typedef struct {
        char *data;
        int32_t device_type, device_id, ndim;
        uint8_t code, bits;
        uint16_t lanes;
        int64_t *shape, *strides;
        uint64_t byte_offset;
    } DLTensor;
    typedef struct {
        uint32_t major, minor;
        void *manager, *deleter;
        uint64_t flags;
        DLTensor tensor;
    } DLManagedTensorVersioned;
""")
TENSOR, VERSIONED = ffi.typeof("DLTensor *"), ffi.typeof("DLManagedTensorVersioned *")
READ_ONLY = 1
HOSTS = {1, 3, 11}  # plain memory, and that pinned by CUDA or ROCm
GPUS = {2: "cuda", 10: "rocm"}
ELEMENTS = {(0, 32, 1): "int32", (2, 16, 1): "float16", (2, 32, 1): "float32", (4, 16, 1): "bfloat16"}
NO_SYNCHRONIZATION = -1

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Array(Protocol):
    """Whatever speaks DLPack, such as NumPy's arrays and PyTorch's tensors."""

    def __dlpack__(self, *arguments: Any, **options: Any) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


class Rows(NamedTuple):
    capsule: object  # keeps the memory, and gives it back when it is collected
    data: Any
    element: str
    shape: tuple[int, ...]
    stride: int  # in elements


def place_of(array: Array) -> str | None:
    """The name of the GPU that holds an array, or None for the host."""
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"a {type(array).__name__} is no array with DLPack, such as NumPy's and PyTorch's")
    kind, index = array.__dlpack_device__()
    if kind in HOSTS:
        return None
    return f"{GPUS.get(kind) or f'DLPack device {kind:d}'}:{index}"


def export(array: Array, stream: int | None) -> tuple[object, Any, int]:
    """The capsule, its tensor and its flags."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
        managed = ffi.cast(VERSIONED, capsule_pointer(capsule, b"dltensor_versioned"))
    except (TypeError, ValueError):  # a producer from before version 1
        capsule = array.__dlpack__(stream=stream)
        return capsule, ffi.cast(TENSOR, capsule_pointer(capsule, b"dltensor")), 0
    return capsule, managed.tensor, managed.flags


def row_stride(name: str, shape: tuple[int, ...], strides: list[int]) -> int:
    """The one distance between successive rows, whatever the number of leading dimensions."""
    stride, count = shape[-1], 1
    even = shape[-1] == 1 or strides[-1] == 1
    for size, step in zip(shape[-2::-1], strides[-2::-1], strict=True):
        if size > 1:
            stride = step if count == 1 else stride
            even &= step == stride * count
            count *= size
    if math.prod(shape) and not (even and stride >= shape[-1]):
        raise ValueError(f"the rows of {name} must be contiguous, evenly spaced and ascending; pass a contiguous copy")
    return stride


def borrow(name: str, array: Array, place: str | None, elements: Collection[str], written: bool = False) -> Rows:
    """`place` is the array's own."""
    capsule, tensor, flags = export(array, NO_SYNCHRONIZATION if place else None)
    element = ELEMENTS.get((tensor.code, tensor.bits, tensor.lanes), "")
    if element not in elements:
        raise TypeError(f"{name} must be {' or '.join(elements)}")
    if written and flags & READ_ONLY:
        raise ValueError(f"{name} is read-only")
    if not tensor.ndim:
        raise ValueError(f"{name} has no dimensions")
    shape = tuple(ffi.unpack(tensor.shape, tensor.ndim))
    stride = row_stride(name, shape, ffi.unpack(tensor.strides, len(shape))) if tensor.strides else shape[-1]
    return Rows(capsule, tensor.data + tensor.byte_offset, element, shape, stride)
