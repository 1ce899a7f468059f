"""Runs GGUF models with their weights kept quantized: a thin binding of libkeepquant."""

from ._device import Device
from ._dlpack import Array
from ._library import Error, lib, text
from ._matrix import Matrix
from ._model import Model, Part, Sampling

__all__ = ["Array", "Device", "Error", "Matrix", "Model", "Part", "Sampling"]
__version__ = text(lib.kq_version())
