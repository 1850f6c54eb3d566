"""The benchmark's command line."""

import argparse
import dataclasses
import datetime
import fnmatch
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import report, results, runner
from benchmarks.case import CONTENDERS, Case, name_of, planning_for


def has_gpu() -> bool:
    try:
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).stdout.startswith(b"GPU")
    except FileNotFoundError:
        return False


def matches(case: Case, pattern: str) -> bool:
    """Whether a shell-style pattern fits the name of a case's row, with or without its variant and its dtype."""
    stems = case.workload, f"{case.workload}/{case.variant}"
    return any(fnmatch.fnmatchcase(name, pattern) for stem in stems for name in (stem, f"{stem}/{case.dtype}"))


def measure(chosen: list[tuple[str, Case]], folder: Path | None, **options: Any) -> bool:
    """Runs cases, each beside its suite's name, then saves and prints the results. Returns whether all passed."""
    if not chosen:
        return True
    date = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC")
    rows, setup = runner.run([case for _, case in chosen], **options)
    left_out = [peer for peer in ("xla", "slices") if peer not in chosen[0][1].contenders]
    unusual = {key: value for key, value in (("planned_for", options["card"]), ("left_out", left_out)) if value}
    run = {"date": date, "method": results.METHOD, **setup, **unusual}
    for name in dict(chosen):
        own = [row for (suite, _), row in zip(chosen, rows, strict=True) if suite == name]
        failures = {name_of(row): row["failure"] for row in own if "failure" in row}
        for failed, reason in failures.items():
            print(f"{name} {failed} failed: {reason}", file=sys.stderr)
        if passed := [row | {"run": run} for row in own if name_of(row) not in failures]:
            if folder and not (folder == results.FOLDER and failures):
                print(f"Wrote {results.save(folder, name, passed)}")
            if "xla" not in left_out:
                print(results.suite(name).report(passed), end="\n\n")
            if unusual:
                print(report.beside_recorded(name, passed), end="\n\n")
    return not any("failure" in row for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Times pallas_ops beside its peers.")
    parser.add_argument("--op", nargs="+", choices=results.suite_names(), help="suites to run (default: all)")
    parser.add_argument(
        "--workload", nargs="+", help="only these rows: WORKLOAD[/VARIANT][/DTYPE], with * for anything"
    )
    parser.add_argument("--dtype", nargs="+", help="only these dtypes")
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="processes that compile")
    parser.add_argument("--no-torch", action="store_true", help="leave out the PyTorch peers")
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="time only these; ours is always timed"
    )
    parser.add_argument("--card", metavar="NAME", help="run the plans of another card, such as A100; never recorded")
    parser.add_argument(
        "--output", type=Path, help="folder to add the results to (default: benchmarks/results, for a full suite only)"
    )
    parser.add_argument(
        "--merge", type=Path, metavar="FOLDER", help="only record an --output folder's rows, and --report"
    )
    parser.add_argument("--report", action="store_true", help="only rewrite the docs from benchmarks/results")
    args = parser.parse_args()
    if args.merge:
        try:
            print("Wrote", *results.merge(args.merge))
        except ValueError as error:
            sys.exit(f"Nothing was merged: {error}.")
    if args.merge or args.report:
        report.write_docs()
        return 0
    if args.output and args.output.resolve() == results.FOLDER.resolve():
        parser.error("--output cannot be benchmarks/results: name another folder, then --merge it")

    try:
        planning_for(args.card)
    except ValueError as error:
        parser.error(str(error))

    contenders = tuple(who for who in CONTENDERS if who in ("ours", *args.contenders))
    with_torch = "torch" in contenders and not args.no_torch
    chosen = [
        (name, dataclasses.replace(case, contenders=contenders))
        for name in args.op or results.suite_names()
        for case in results.suite(name).cases()
        if any(matches(case, pattern) for pattern in args.workload or ["*"])
        and case.dtype in (args.dtype or [case.dtype])
    ]
    chosen = [(name, case) for name, case in chosen if case.is_wanted]
    for pattern in args.workload or ():
        if not any(matches(case, pattern) for _, case in chosen):
            parser.error(f"no chosen case has the workload {pattern}")
    if missing := set(args.dtype or ()) - {case.dtype for _, case in chosen}:
        parser.error(f"no chosen case has the dtype {', '.join(sorted(missing))}")
    if not has_gpu():
        sys.exit("The benchmark needs an NVIDIA GPU, and this machine has none. Recorded results are in docs/speed.md.")
    if with_torch and any(case.has_torch_peer for _, case in chosen) and not importlib.util.find_spec("torch"):
        sys.exit('The PyTorch peers need `pip install ".[benchmark]"`. Or pass --no-torch.')

    partial = args.workload or args.dtype or args.no_torch or args.card or contenders != CONTENDERS
    folder = args.output or (None if partial else results.FOLDER)
    together = [(name, case) for name, case in chosen if not getattr(results.suite(name), "ALONE", False)]
    alone = [pair for pair in chosen if pair not in together]
    options = {"jobs": args.jobs, "with_torch": with_torch, "card": args.card}
    return int(not (measure(together, folder, **options) and measure(alone, folder, **options, alone=True)))


if __name__ == "__main__":
    sys.exit(main())
