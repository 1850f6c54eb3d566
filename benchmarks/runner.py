"""Runs cases in worker processes. They all compile at once; then each has the GPU to itself in turn."""

import multiprocessing
import os
import queue
import signal
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from tqdm import tqdm

from benchmarks.case import Case, Row

INTERRUPTED = "interrupted"


def _attempt(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except Exception:
        return {"failure": traceback.format_exc(limit=-3)}


def _jax_worker(cases: Sequence[Case], taken: Any, ready: Any, turn: Any, events: Any) -> None:
    import jax

    prepared = {}
    while True:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(cases):
            break
        prepared[number] = _attempt(cases[number].prepare)
        events.put(None)
    ready.release()
    turn.wait()
    versions = {"card": jax.devices()[0].device_kind, "jax": jax.__version__}
    for number, measure in prepared.items():
        events.put((number, _attempt(measure) if callable(measure) else measure, versions))


def _torch_worker(cases: Sequence[Case], _taken: Any, ready: Any, turn: Any, events: Any) -> None:
    import torch

    torch.zeros(1, device="cuda")
    ready.release()
    turn.wait()
    versions = {"torch": str(torch.__version__), "cudnn": torch.backends.cudnn.version()}
    for number, case in enumerate(cases):
        events.put((number, _attempt(case.measure_torch), versions))
        torch.cuda.empty_cache()


def _work(worker: Callable[..., None], *args: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops its workers.
    worker(*args)
    events = args[-1]
    events.close()
    events.join_thread()
    os._exit(0)  # Tearing down CUDA in order takes a second, and the next worker is waiting.


def run(cases: Sequence[Case], *, jobs: int, with_torch: bool) -> tuple[list[Row], Row]:
    """Returns a row for each case, and the card and library versions.

    A case that failed has a `failure`. After Ctrl-C so do those that were not measured, and the rest are kept.
    """
    with_torch = with_torch and any(case.has_torch_peer for case in cases)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = multiprocessing.get_context("spawn")
    taken, ready, events = context.Value("i", 0), context.Semaphore(0), context.Queue()
    kinds = [_torch_worker] * with_torch + [_jax_worker] * min(jobs, len(cases))
    turns = [context.Event() for _ in kinds]
    workers = [
        context.Process(target=_work, args=(kind, cases, taken, ready, turn, events), daemon=True)
        for kind, turn in zip(kinds, turns, strict=True)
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

    def take_turns() -> None:
        waiting = 0
        while waiting < sum(worker.is_alive() for worker in workers):
            collect()
            waiting += ready.acquire(block=False)
        progress.set_description("measuring")
        for worker, turn in zip(workers, turns, strict=True):
            if worker.is_alive():
                turn.set()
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
