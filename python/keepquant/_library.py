"""Loads libkeepquant. Its declarations are read from keepquant.h itself, so nothing here repeats them."""

import re
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import cffi

FOLDER = Path(__file__).parent
NOT_DECLARATIONS = re.compile(r"#ifdef __cplusplus.*?#endif|^#[^\n]*|KQ_API", re.DOTALL | re.MULTILINE)

ffi: Any = cffi.FFI()
ffi.cdef(NOT_DECLARATIONS.sub("", (FOLDER / "keepquant.h").read_text(encoding="utf-8")) + "void free(void *);")
lib = ffi.dlopen(str(FOLDER / "libkeepquant.so"))


class Error(Exception):
    """A failure in the library, with its message. `status` is a kq_status's name, such as "KQ_ERROR_IO"."""

    status: str | None = None


def text(characters: Any) -> str:
    return str(ffi.string(characters), errors="replace")


def c_string(value: bytes) -> bytes:
    if b"\0" in value:
        raise ValueError(f"{value!r} has a NUL, at which C would end it")
    return value


def check(status: int) -> None:
    if status:
        error = Error(text(lib.kq_last_error()))
        error.status = ffi.string(ffi.cast("kq_status", status))
        raise error


def create(function: Any, *arguments: object) -> Any:
    """Calls a function whose last parameter receives what it makes."""
    made = ffi.new(ffi.typeof(function).args[-1])
    check(function(*arguments, made))
    return made[0]


class Handle:
    """Frees a C object when it is collected, under `lock`, and before its `parents`, even in a cycle."""

    def __init__(
        self,
        pointer: Any,
        free: Callable[[Any], None],
        *parents: object,
        lock: AbstractContextManager[object] | None = None,
    ) -> None:
        def release(*_parents: object) -> None:
            with lock or nullcontext():
                free(pointer)

        self.pointer = pointer
        # A daemon thread may still use the object at exit, when the system frees it anyway.
        weakref.finalize(self, release, *parents).atexit = False
