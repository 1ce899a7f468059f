"""Devices."""

import threading

from ._library import Handle, c_string, create, lib, text


class Device:
    """A CPU or an accelerator: "auto", "cpu", "cpu:TIER", "cuda[:N]", "rocm[:N]" or "tt[:N]".

    Threads may share it and what is made on it. Their calls take turns.
    """

    def __init__(self, name: str = "auto", threads: int = 0) -> None:
        self._lock = threading.RLock()
        self._handle = Handle(create(lib.kq_device_open, c_string(name.encode()), threads), lib.kq_device_close)
        info = lib.kq_device_describe(self._handle.pointer)
        self.name: str = text(info.name)
        self.description: str = text(info.description)


def as_device(device: Device | str) -> Device:
    return device if isinstance(device, Device) else Device(device)
