"""Lets many processes compile at once, while each autotunes with the GPU to itself.

XLA and PyTorch pick their algorithms by timing them, between long stretches of work on the CPU. CUPTI reports each call
to the CUDA driver, so a process can hold a lock from its first launch until the GPU has finished its last.
"""

import contextlib
import ctypes
import fcntl
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

# The seconds that a turn lasts after each kind of call. Work that is timed is waited for at once, and a timed run
# follows the wait for its warm-up.
LAUNCH, OTHER, WAIT = 0.25, 0.02, 0.001
_KINDS = {
    b"cuLaunch": LAUNCH,
    b"cu(GraphLaunch|Memset|Memcpy|EventRecord)": OTHER,
    b"cu(Stream|Event|Ctx)Synchronize": WAIT,
}
_DRIVER_CALLS, _MOST_CALLS = 1, 1024  # CUPTI's domain for them, and a bound on their numbers
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.POINTER(ctypes.c_int))


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Processes may start on the GPU together, but not during a turn."""
    with open(__file__) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


class Turns:
    """One process's hold on the lock. A lock on a file ends if its process dies.

    An algorithm may launch hundreds of kernels, and a report of each would add to its time. So `report(call, False)`
    silences a kind of launch until the next wait, or the end of the turn.
    """

    waited = 0.0  # the seconds that this process has spent waiting
    are_taken = False  # whether it shares the GPU, and so can time nothing

    def __init__(self, report: Callable[[int, bool], None]) -> None:
        self._file, self._changed = open(__file__), threading.Lock()  # noqa: SIM115
        self._holds, self._waits, self._until = threading.Event(), 0, 0.0
        self._report, self._silenced = report, set[int]()
        threading.Thread(target=self._release_when_idle, daemon=True).start()

    def before(self, call: int, kind: float) -> None:
        with self._changed:
            if not self._holds.is_set():
                start = time.perf_counter()
                fcntl.flock(self._file, fcntl.LOCK_EX)
                Turns.waited += time.perf_counter() - start
                self._holds.set()
            self._waits += kind == WAIT
            self._until = max(self._until, time.perf_counter() + kind)

    def after_launch(self, call: int) -> None:
        """If a call is silenced before it returns, CUPTI never again reports the start of a call on that thread."""
        with self._changed:
            if self._holds.is_set():
                self._silenced.add(call)
                self._report(call, False)

    def after_wait(self) -> None:
        with self._changed:
            self._waits, self._until = self._waits - 1, time.perf_counter() + WAIT
            self._listen()

    def _listen(self) -> None:
        while self._silenced:
            self._report(self._silenced.pop(), True)

    def _release_when_idle(self) -> None:
        while self._holds.wait():
            time.sleep(WAIT / 2)
            with self._changed:
                if self._waits <= 0 and time.perf_counter() > self._until:
                    self._listen()
                    fcntl.flock(self._file, fcntl.LOCK_UN)
                    self._holds.clear()


@contextlib.contextmanager
def taking_turns() -> Iterator[None]:
    """JAX or PyTorch must have started on the GPU. Afterwards CUPTI is detached, so it slows no launch."""
    cupti = ctypes.CDLL(re.findall(r"\S*/libcupti\.so\S*", Path("/proc/self/maps").read_text())[0])
    subscriber, name, kinds = ctypes.c_void_p(), ctypes.c_char_p(), dict[int, float]()

    def report(call: int, is_wanted: bool) -> None:
        cupti.cuptiEnableCallback(int(is_wanted), subscriber, _DRIVER_CALLS, call)

    @_Callback
    def on_call(_user: int, _domain: int, call: int, has_returned: "ctypes._Pointer[ctypes.c_int]") -> None:
        if not has_returned[0]:
            turns.before(call, kinds[call])
        elif kinds[call] == LAUNCH:
            turns.after_launch(call)
        elif kinds[call] == WAIT:
            turns.after_wait()

    turns = Turns(report)
    if status := cupti.cuptiSubscribe(ctypes.byref(subscriber), on_call, None):
        raise RuntimeError(f"CUPTI refused a subscriber, with status {status}. Is a profiler attached?")
    for call in range(1, _MOST_CALLS):
        if cupti.cuptiGetCallbackName(_DRIVER_CALLS, call, ctypes.byref(name)) == 0:
            for pattern, kind in _KINDS.items():
                if re.match(pattern, name.value or b""):
                    kinds[call] = kind
                    report(call, True)
    Turns.are_taken = True
    try:
        yield
    finally:
        Turns.are_taken = False
        turns.after_wait()  # so that nothing is left to report to a subscriber that has gone
        cupti.cuptiUnsubscribe(subscriber)
        cupti.cuptiFinalize()
