"""Lets many processes compile at once, while each autotunes with the GPU to itself.

XLA and PyTorch pick their algorithms by timing them, between long stretches of work on the CPU. CUPTI reports each call
to the CUDA driver, so a process can hold a lock from its first launch until the GPU has finished its last.
"""

import contextlib
import ctypes
import fcntl
import math
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# The seconds that a turn lasts after each kind of call. Work that is timed is waited for at once, and a timed run
# follows the wait for its warm-up.
_LINGER = {"cu(Launch|GraphLaunch|Memset|Memcpy|EventRecord)": 0.02, "cu(Stream|Event|Ctx)Synchronize": 0.001}
_DRIVER_CALLS, _MOST_CALLS = 1, 1024  # CUPTI's domain for them, and a bound on their numbers
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.POINTER(ctypes.c_int))


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Processes may start on the GPU together, but not during a turn."""
    with open(__file__) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


class Turns:
    """One process's hold on the lock. A lock on a file ends if its process dies."""

    waited = 0.0  # the seconds that this process has spent waiting

    def __init__(self) -> None:
        self._file, self._changed = open(__file__), threading.Lock()  # noqa: SIM115
        self._holds, self._calls, self._until = threading.Event(), 0, math.inf
        threading.Thread(target=self._release_when_idle, daemon=True).start()

    def enter(self) -> None:
        with self._changed:
            if not self._holds.is_set():
                start = time.perf_counter()
                fcntl.flock(self._file, fcntl.LOCK_EX)
                Turns.waited += time.perf_counter() - start
                self._holds.set()
            self._calls += 1

    def leave(self, linger: float) -> None:
        with self._changed:
            self._calls, self._until = self._calls - 1, time.perf_counter() + linger

    def _release_when_idle(self) -> None:
        while self._holds.wait():
            time.sleep(min(_LINGER.values()) / 2)
            with self._changed:
                if self._calls <= 0 and time.perf_counter() > self._until:
                    fcntl.flock(self._file, fcntl.LOCK_UN)
                    self._holds.clear()


@contextlib.contextmanager
def taking_turns() -> Iterator[None]:
    """JAX or PyTorch must have started on the GPU. Afterwards CUPTI is detached, so it slows no launch."""
    cupti = ctypes.CDLL(re.findall(r"\S*/libcupti\.so\S*", Path("/proc/self/maps").read_text())[0])
    turns, subscriber, name, lingers = Turns(), ctypes.c_void_p(), ctypes.c_char_p(), dict[int, float]()

    @_Callback
    def on_call(_user: int, _domain: int, number: int, has_returned: Any) -> None:
        turns.leave(lingers[number]) if has_returned[0] else turns.enter()

    if status := cupti.cuptiSubscribe(ctypes.byref(subscriber), on_call, None):
        raise RuntimeError(f"CUPTI refused a subscriber, with status {status}. Is a profiler attached?")
    for number in range(1, _MOST_CALLS):
        if cupti.cuptiGetCallbackName(_DRIVER_CALLS, number, ctypes.byref(name)) == 0:
            for pattern, linger in _LINGER.items():
                if re.match(pattern.encode(), name.value or b""):
                    lingers[number] = linger
                    cupti.cuptiEnableCallback(1, subscriber, _DRIVER_CALLS, number)
    try:
        yield
    finally:
        cupti.cuptiUnsubscribe(subscriber)
        cupti.cuptiFinalize()
