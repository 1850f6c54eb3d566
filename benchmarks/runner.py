"""Runs cases in worker processes. They all compile, then all warm up; then each has the GPU to itself in turn."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import queue
import signal
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tqdm import tqdm

from benchmarks import turns
from benchmarks.case import AfterWarmUp, Case, Row, planning_for

INTERRUPTED = "interrupted"


def _attempt(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except Exception:
        return {"failure": traceback.format_exc(limit=-3)}


def _claims(taken: Any, count: int) -> Iterator[int]:
    """The numbers of the cases that no other worker has taken."""
    while True:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= count:
            return
        yield number


def _jax_worker(cases: Sequence[Case], numbers: Iterator[int], pause: Callable[[], None], events: Any) -> None:
    import jax

    with turns.starting():
        versions = {"card": jax.devices()[0].device_kind, "jax": jax.__version__}
    prepared = {}
    with turns.taking_turns() if jax.default_backend() == "gpu" else contextlib.nullcontext():
        for number in numbers:
            prepared[number] = _attempt(cases[number].prepare)
            events.put(None)
    pause()
    for measure in prepared.values():
        if isinstance(measure, AfterWarmUp):
            _attempt(measure.warm_up)  # Measuring will report a program that cannot run.
    pause()
    for number, measure in prepared.items():
        events.put((number, _attempt(measure) if callable(measure) else measure, versions))


def _planned_worker(card: str | None, *args: Any) -> None:
    with planning_for(card):  # Some cases trace while they measure.
        _jax_worker(*args)


def _torch_worker(cases: Sequence[Case], numbers: Iterator[int], pause: Callable[[], None], events: Any) -> None:
    import torch

    with turns.starting():
        torch.zeros(1, device="cuda")
    own = []
    with turns.taking_turns():  # PyTorch compiles and autotunes in a program's first run, and remembers its choices.
        for number in numbers:
            own.append(number)
            _attempt(cases[number].measure_torch)
            torch.cuda.empty_cache()
    pause()
    pause()  # It has nothing to warm up.
    versions = {"torch": str(torch.__version__), "cudnn": torch.backends.cudnn.version()}
    for number in own:
        events.put((number, _attempt(cases[number].measure_torch), versions))
        torch.cuda.empty_cache()


def _work(worker: Any, cases: Sequence[Case], most: int | None, taken: Any, paused: Any, go: Any, events: Any) -> None:
    def pause() -> None:
        paused.release()
        go.acquire()

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops its workers.
    worker(cases, itertools.islice(_claims(taken, len(cases)), most), pause, events)
    events.close()
    events.join_thread()
    os._exit(0)  # Tearing down CUDA in order takes a second, and the next worker is waiting.


def run(
    cases: Sequence[Case], *, jobs: int, with_torch: bool, alone: bool = False, card: str | None = None
) -> tuple[list[Row], Row]:
    """Returns a row for each case, and the card and library versions.

    `alone` gives each case a process of its own, so that none finds another's work in the compiler's caches.
    `card` is another card to plan for.
    A case that failed has a `failure`. After Ctrl-C so do those that were not measured, and the rest are kept.
    """
    with_torch = with_torch and any(case.has_torch_peer for case in cases)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = multiprocessing.get_context("spawn")
    events, jobs = context.Queue(), min(jobs, len(cases))
    # Each library's workers share out all the cases.
    torch_kind: Any = _torch_worker, cases, None, context.Value("i", 0)
    jax_kind = functools.partial(_planned_worker, card), cases, 1 if alone else None, context.Value("i", 0)
    kinds = [torch_kind] * (with_torch * -(-jobs // 3)) + [jax_kind] * (len(cases) if alone else jobs)
    gates = [(context.Semaphore(0), context.Semaphore(0)) for _ in kinds]
    workers = [
        context.Process(target=_work, args=(*kind, *gate, events), daemon=True)
        for kind, gate in zip(kinds, gates, strict=True)
    ]
    for worker in workers:
        worker.start()

    rows: list[Row] = [case.label for case in cases]
    reports, setup = [0] * len(cases), {}
    progress = tqdm(total=len(cases) * (2 + with_torch), desc="compiling", mininterval=1)

    def collect() -> None:
        try:
            while True:
                if event := events.get(timeout=0.01):
                    number, measured, versions = event
                    rows[number].update(measured)
                    setup.update(versions)
                    reports[number] += 1
                progress.update()
        except queue.Empty:
            return

    def wait_for_all(next_stage: str) -> None:
        for worker, (paused, _) in zip(workers, gates, strict=True):
            while worker.is_alive() and not paused.acquire(block=False):
                collect()
        progress.set_description(next_stage)

    def take_turns() -> None:
        wait_for_all("warming up")
        for _, go in gates:
            go.release()
        wait_for_all("measuring")
        for worker, (_, go) in zip(workers, gates, strict=True):
            go.release()
            while worker.is_alive():
                collect()

    unfinished = "its worker process died"
    try:
        take_turns()
    except KeyboardInterrupt:
        unfinished = INTERRUPTED
        for worker in workers:
            worker.kill()
    collect()
    progress.close()

    for case, row, count in zip(cases, rows, reports, strict=True):
        if count < 1 + with_torch:
            row.setdefault("failure", unfinished)
        if "failure" not in row:
            row.update(case.summarise(row))
    return rows, setup
