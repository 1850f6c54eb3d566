"""The benchmark's command line."""

import argparse
import dataclasses
import fnmatch
import importlib.util
import os
import shutil
import sys
from pathlib import Path

from benchmarks import report, results, runner, tables
from benchmarks.case import Case
from benchmarks.results import Table
from benchmarks.rows import Row
from pallas_ops._core.card import CARDS


def _parser() -> argparse.ArgumentParser:
    ops = dict.fromkeys(name for table in results.tables() for name in (table.suite, table.name))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Times pallas_ops beside its peers.")
    add = parser.add_argument
    add("--op", nargs="+", choices=ops, default=ops, help="suites, or tables of them, to run (default: all)")
    add("--workload", nargs="+", default=["*"], help="only these rows: WORKLOAD[/VARIANT][/DTYPE], * for anything")
    add("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="processes that compile")
    add("--no-torch", action="store_true", help="leave out the PyTorch peers")
    add("--contenders", choices=("all", "ours"), default="all", help="who is timed; ours is always checked")
    add("--card", choices=CARDS, help="run the plans of another card")
    add("--output", type=Path, default="build/benchmarks", help="where each row goes once measured (%(default)s)")
    add("--merge", type=Path, metavar="FOLDER", help="only record an --output folder's rows, and --report")
    add("--report", action="store_true", help="only rewrite the docs from benchmarks/results")
    return parser


def _matches(case: Case, pattern: str) -> bool:
    """Whether a shell-style pattern fits the name of a case's row, with or without its variant and its dtype."""
    row = case.row()
    names = row.workload, row.stem, f"{row.workload}/{row.dtype}", row.name
    return any(fnmatch.fnmatchcase(name, pattern) for name in names)


def _measure(chosen: list[tuple[Table, Case]], args: argparse.Namespace, with_torch: bool) -> list[Row]:
    """Saves each row as it comes, and prints them all at the end."""

    def keep(number: int, row: Row) -> None:
        table, case = chosen[number]
        # `--merge` refuses a row that has a flag.
        if args.card:
            row.run["flag"] = f"--card {args.card}"
        elif not case.with_peers:
            row.run["flag"] = "--contenders ours"
        elif case.has_torch_peer and not with_torch:
            row.run["flag"] = "--no-torch"
        results.save(args.output, table.suite, [row])

    rows = runner.run([case for _, case in chosen], keep, jobs=args.jobs, with_torch=with_torch, card=args.card)
    for table in results.tables():
        own = [row for (owner, _), row in zip(chosen, rows, strict=True) if owner is table]
        for row in own:
            if row.failure:
                print(f"{table.name} {row.name} failed: {row.failure}", file=sys.stderr)
        if passed := [row for row in own if not row.failure]:
            text = tables.of_rows(passed, results.load(results.FOLDER, table.suite))
            print(table.name, text, tables.over_floor(passed), sep="\n\n", flush=True)
    return rows


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.merge:
        try:
            results.merge(args.merge)
        except ValueError as error:
            sys.exit(f"Nothing was merged: {error}.")
    if args.merge or args.report:
        report.write_docs()
        return 0

    chosen = [
        (table, dataclasses.replace(case, with_peers=args.contenders == "all"))
        for table in results.tables()
        if table.suite in args.op or table.name in args.op
        for case in table.cases
        if any(_matches(case, pattern) for pattern in args.workload)
    ]
    with_torch = args.contenders == "all" and not args.no_torch
    if args.output.resolve() == results.FOLDER.resolve():
        parser.error("--output cannot be benchmarks/results: name another folder, then --merge it")
    for pattern in args.workload:
        if not any(_matches(case, pattern) for _, case in chosen):
            parser.error(f"no chosen case has the workload {pattern}")
    if not shutil.which("nvidia-smi"):
        sys.exit("The benchmark needs an NVIDIA GPU, and this machine has none. Recorded results are in docs/speed.md.")
    if with_torch and any(case.has_torch_peer for _, case in chosen) and not importlib.util.find_spec("torch"):
        sys.exit('The PyTorch peers need `pip install ".[benchmark]"`. Or pass --no-torch.')

    failures: list[str] = []
    for alone in (False, True):
        group = [(table, case) for table, case in chosen if case.alone == alone]
        if group and runner.INTERRUPTED not in failures:
            failures += [row.failure for row in _measure(group, args, with_torch) if row.failure]
    print(f"The rows that passed are in {args.output}, and --merge records them.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
