"""Runs aimed draws in several processes for a while, and counts the branches that they took."""

import collections
import itertools
import multiprocessing
import queue
import time
import warnings

import jax

import tests.conftest  # noqa: F401
from tests.comparison import aimed


def _work(worker, args, messages):
    warnings.filterwarnings("ignore", ".*nu_dtype")
    counts, seeds = collections.Counter(), itertools.count((args.seed * 1000 + worker) * 100_000)
    settings = {"large": jax.default_backend() == "gpu", "card": args.card}
    for op in itertools.islice(itertools.cycle(args.ops), worker, None):
        candidates = list(itertools.islice(seeds, args.candidates))
        messages.put((worker, "started", (op, candidates)))
        try:
            draw = aimed(op, candidates, counts, **settings)
            messages.put((worker, "started", (op, [draw.seed])))
            is_magnified = draw.check()
        except Exception as error:
            messages.put((worker, "failed", f"{type(error).__name__}: {str(error)[:500]}"))
        else:
            counts.update(draw.branches)
            messages.put(
                (worker, "passed", draw.branches | ({f"{op}: judged by XLA's error": 1} if is_magnified else {}))
            )
        jax.clear_caches()


def run(args):
    context = multiprocessing.get_context("spawn")
    messages, running, failures = context.Queue(), {}, 0
    passed, branches = collections.Counter(), collections.Counter()
    workers = [context.Process(target=_work, args=(n, args, messages), daemon=True) for n in range(args.workers)]

    def fail(worker, why):
        op, seeds = running.get(worker, (args.ops[0], []))
        replay = f"--ops {op} --replay {' '.join(map(str, seeds))}" + f" --card {args.card}" * bool(args.card)
        print(f"FAILED {why}\n  python -m tests.comparison {replay}", flush=True)
        return 1

    for worker in workers:
        worker.start()
    end = time.monotonic() + args.seconds
    while (left := end - time.monotonic()) > 0:
        try:
            worker, event, value = messages.get(timeout=left)
        except queue.Empty:
            break
        if event == "started":
            running[worker] = value
        elif event == "failed":
            failures += fail(worker, value)
        else:
            passed[running[worker][0]] += 1
            branches.update(value)
    failures += sum(fail(number, "the process died") for number, worker in enumerate(workers) if not worker.is_alive())
    for worker in workers:
        worker.kill()
    print(*(f"{count:6}  {name}" for name, count in sorted(branches.items())), sep="\n")
    print(f"{passed.total()} passed {dict(passed)}, {failures} failed, {list(branches.values()).count(0)} unreached")
    return failures or not passed
