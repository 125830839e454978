"""Sends arrays of PyTorch or CuPy between two processes, through Memlane's C API.

Usage: arrays.py LIBMEMLANE torch|cupy

It compares every element, and prints each size's rate and the lanes that carried it.
"""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import multiprocessing
import sys
import time
from ctypes import byref, c_char_p, c_int64, c_size_t, c_uint64, c_void_p
from multiprocessing.connection import Connection
from typing import Any

# The largest spans several of PyTorch's expandable chunks, which have 20 MiB.
SIZES = (8, 64 << 10, 1 << 20, 50 << 20)
REPEATS = 20
PATIENCE = c_int64(60 * 10**9)
TAG, EXACT_TAG, ANY_SOURCE = c_uint64(7), c_uint64(2**64 - 1), c_uint64(0)
CounterVisitor = ctypes.CFUNCTYPE(None, c_char_p, c_uint64, c_void_p)


class Arrays:
    """Arrays of 32-bit integers on the GPU."""

    def __init__(self, name: str) -> None:
        self.module = importlib.import_module(name)
        self.is_torch = name == "torch"

    def has_gpu(self) -> bool:
        return bool(self.module.cuda.is_available())

    def counting(self, first: int, size: int) -> Any:
        """An array of `size` bytes that counts up from `first`, and is ready to be sent."""
        place = {"device": "cuda"} if self.is_torch else {}
        array = self.module.arange(first, first + size // 4, dtype=self.module.int32, **place)
        if self.is_torch:
            self.module.cuda.synchronize()
        else:
            self.module.cuda.Device().synchronize()
        return array

    def address(self, array: Any) -> c_void_p:
        return c_void_p(array.data_ptr() if self.is_torch else array.data.ptr)

    def release_unused(self) -> None:
        if self.is_torch:
            self.module.cuda.empty_cache()
        else:
            self.module.get_default_memory_pool().free_all_blocks()


class Worker:
    """A worker with an endpoint to the process at the other end of `pipe`."""

    def __init__(self, path: str, pipe: Connection) -> None:
        self.library = ctypes.CDLL(path)
        self.library.memlane_last_error.restype = c_char_p
        self.context, self.worker, self.peer = c_void_p(), c_void_p(), c_uint64()
        self.call("context_create", None, byref(self.context))
        self.call("worker_create", self.context, None, byref(self.worker))
        address, length = c_void_p(), c_size_t()
        self.call("worker_address", self.worker, byref(address), byref(length))
        pipe.send_bytes(ctypes.string_at(address, length.value))
        theirs = pipe.recv_bytes()
        self.call("connect", self.worker, theirs, c_size_t(len(theirs)), byref(self.peer))

    def call(self, name: str, *arguments: object) -> None:
        if getattr(self.library, f"memlane_{name}")(*arguments) < 0:
            raise RuntimeError(f"{name}: {self.library.memlane_last_error().decode()}")

    def transfer(self, is_sender: bool, address: c_void_p, size: int) -> None:
        request = c_uint64()
        rest = (address, c_size_t(size), None, byref(request))
        if is_sender:
            self.call("send", self.worker, self.peer, TAG, *rest)
        else:
            self.call("receive", self.worker, ANY_SOURCE, TAG, EXACT_TAG, *rest)
        self.call("request_wait", self.worker, request, PATIENCE, None)

    def counters(self) -> dict[str, int]:
        found: dict[str, int] = {}

        def visit(name: bytes, value: int, _argument: int) -> None:
            found[name.decode()] = value

        self.call("worker_counters", self.worker, CounterVisitor(visit), None)
        return found

    def close(self) -> None:
        self.call("worker_destroy", self.worker)
        self.call("context_destroy", self.context)


def exchange(path: str, name: str, pipe: Connection, is_sender: bool) -> None:
    arrays, worker = Arrays(name), Worker(path, pipe)
    # The second pass has the addresses of the first, with new memory behind them.
    for first, size in enumerate(SIZES * 2, start=1):
        array = arrays.counting(first if is_sender else 0, size)
        worker.transfer(is_sender, arrays.address(array), size)
        if not bool((array == arrays.counting(first, size)).all()):
            raise RuntimeError(f"{size} bytes arrived wrong")
        before, start = worker.counters(), time.perf_counter()
        for _ in range(REPEATS):
            worker.transfer(is_sender, arrays.address(array), size)
        rate = REPEATS * size / (time.perf_counter() - start) / 1e9
        routes = [
            counter
            for counter, value in worker.counters().items()
            if counter.startswith(("lane.", "fallback.")) and value > before.get(counter, 0)
        ]
        if not is_sender:
            print(f"{size:>10} bytes {rate:10.3f} GB/s  {' '.join(routes)}", flush=True)
        del array
        arrays.release_unused()
    worker.close()


def main() -> int:
    path, name = sys.argv[1:]
    if importlib.util.find_spec(name) is None or not Arrays(name).has_gpu():
        print(f"skipped: this Python has no {name} that sees a GPU")
        return 0
    processes = multiprocessing.get_context("spawn")
    near, far = processes.Pipe()
    sender = processes.Process(target=exchange, args=(path, name, far, True), daemon=True)
    sender.start()
    far.close()
    exchange(path, name, near, False)
    sender.join()
    return int(sender.exitcode != 0)


if __name__ == "__main__":
    sys.exit(main())
