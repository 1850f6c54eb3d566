"""Runs cases in worker processes. They all compile, then all warm up; then each has the GPU to itself in turn."""

import collections
import contextlib
import dataclasses
import datetime
import functools
import itertools
import math
import multiprocessing
import os
import queue
import signal
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.queues import Queue
from multiprocessing.sharedctypes import Synchronized

import jax
from tqdm import tqdm

import pallas_ops
from benchmarks import turns
from benchmarks.case import Case, Prepared
from benchmarks.rows import Row
from pallas_ops._core.card import CardName

INTERRUPTED = "interrupted"
_CONTEXT = multiprocessing.get_context("spawn")


@dataclasses.dataclass
class _Post:
    """A worker's share of the cases, and its line to the parent."""

    cases: Sequence[Case]
    taken: "Synchronized[int]"  # how many cases its library's workers have claimed
    most: int | None
    events: "Queue[tuple[int, Row] | None]"  # None for a case that has compiled, and later its number and row

    def __post_init__(self) -> None:
        self.paused = _CONTEXT.Semaphore(0)
        self.go = _CONTEXT.Semaphore(0)

    def claims(self) -> Iterator[tuple[int, Case]]:
        """Cases that no other worker has taken, with their numbers."""
        for _ in itertools.islice(self.cases, self.most):
            with self.taken.get_lock():
                number = self.taken.value
                self.taken.value += 1
            if number >= len(self.cases):
                return
            yield number, self.cases[number]

    def pause(self) -> None:
        self.paused.release()
        self.go.acquire()

    def report(self, number: int, row: Row, **versions: str) -> None:
        self.events.put((number, dataclasses.replace(row, run=versions)))


def _attempt[T](case: Case, action: Callable[[], T]) -> T | Row:
    try:
        return action()
    except Exception:
        return dataclasses.replace(case.row(), failure=traceback.format_exc(limit=-3))


def _jax_worker(card: CardName | None, post: _Post) -> None:
    with turns.starting():
        device = jax.devices()[0]
    prepared = {}
    with pallas_ops.options(card=card):  # Some cases trace while they measure.
        with turns.taking_turns() if jax.default_backend() == "gpu" else contextlib.nullcontext():
            for number, case in post.claims():
                prepared[number] = _attempt(case, case.prepare)
                post.events.put(None)
        post.pause()
        for number, ready in prepared.items():
            if isinstance(ready, Prepared):
                _attempt(post.cases[number], ready.warm_up)  # Measuring will report a program that cannot run.
        post.pause()
        for number, ready in prepared.items():
            row = _attempt(post.cases[number], ready.measure) if isinstance(ready, Prepared) else ready
            post.report(number, row, card=device.device_kind, jax=jax.__version__)


def _torch_row(case: Case) -> Row:
    row = case.row()
    case.measure_torch(row)
    return row


def _torch_worker(post: _Post) -> None:
    import torch

    with turns.starting():
        torch.zeros(1, device="cuda")
    own = []
    with turns.taking_turns():  # PyTorch compiles and autotunes in a program's first run, and remembers its choices.
        for number, case in post.claims():
            own.append((number, case))
            _attempt(case, functools.partial(_torch_row, case))
            torch.cuda.empty_cache()
    post.pause()
    post.pause()  # It has nothing to warm up.
    for number, case in own:
        row = _attempt(case, functools.partial(_torch_row, case))
        post.report(number, row, torch=str(torch.__version__), cudnn=str(torch.backends.cudnn.version()))
        torch.cuda.empty_cache()


def _work(worker: Callable[[_Post], None], post: _Post) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops its workers.
    worker(post)
    post.events.close()
    post.events.join_thread()
    os._exit(0)  # Tearing down CUDA in order takes a second, and the next worker is waiting.


def run(
    cases: Sequence[Case], keep: Callable[[int, Row], None], *, jobs: int, with_torch: bool, card: CardName | None
) -> list[Row]:
    """Returns a row for each case. `keep` is given each good row, and its case's number, as soon as it is complete.

    Either all the cases run `alone`, or none does. `card` is another card to plan for.
    A row that failed has a `failure`. After Ctrl-C so do those that were not measured.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    sides = [side for case in cases for side in case.sides()]
    owners = [number for number, case in enumerate(cases) for _ in case.sides()]
    alone = cases[0].alone
    with_torch = with_torch and any(case.has_torch_peer for case in cases)
    jobs = min(jobs, len(sides))
    events = _CONTEXT.Queue()
    workers: list[tuple[multiprocessing.context.SpawnProcess, _Post]] = []

    def start(worker: Callable[[_Post], None], count: int, most: int | None) -> None:
        """Each library's workers share out all the cases."""
        taken = _CONTEXT.Value("i", 0)
        for _ in range(count):
            post = _Post(sides, taken, most, events)
            process = _CONTEXT.Process(target=_work, args=(worker, post), daemon=True)
            process.start()
            workers.append((process, post))

    if with_torch:
        start(_torch_worker, math.ceil(jobs / 3), most=None)
    start(functools.partial(_jax_worker, card), len(sides) if alone else jobs, most=1 if alone else None)

    date = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC")
    rows = [dataclasses.replace(case.row(), run={"date": date}) for case in cases]
    awaited = collections.Counter(owners * 2 if with_torch else owners)  # how many reports each row still lacks
    progress = tqdm(total=len(sides) + awaited.total(), desc="compiling", mininterval=1)

    def receive(side: int, measured: Row) -> None:
        number = owners[side]
        rows[number].add(measured)
        awaited[number] -= 1
        if not awaited[number] and not rows[number].failure:
            cases[number].summarise(rows[number])
            if "H100" not in rows[number].run["card"]:  # Floors count an H100's rates.
                rows[number].floor_us = None
            keep(number, rows[number])

    def collect() -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                if event := events.get(timeout=0.01):
                    receive(*event)
                progress.update()

    def wait_for_all(next_stage: str) -> None:
        for process, post in workers:
            while process.is_alive() and not post.paused.acquire(block=False):
                collect()
        progress.set_description(next_stage)

    unfinished = "its worker process died"
    try:
        wait_for_all("warming up")
        for _, post in workers:
            post.go.release()
        wait_for_all("measuring")
        for process, post in workers:
            post.go.release()
            while process.is_alive():
                collect()
    except KeyboardInterrupt:
        unfinished = INTERRUPTED
        for process, _ in workers:
            process.kill()
    collect()
    progress.close()

    for number, row in enumerate(rows):
        if awaited[number]:
            row.failure = row.failure or unfinished
    return rows
