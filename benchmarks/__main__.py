"""The benchmark's command line."""

import argparse
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import report, results, runner
from benchmarks.case import Case


def has_gpu() -> bool:
    try:
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).stdout.startswith(b"GPU")
    except FileNotFoundError:
        return False


def measure(chosen: list[tuple[str, Case]], folder: Path | None, jobs: int, with_torch: bool) -> bool:
    """Runs cases, each beside its suite's name, then saves and prints the results. Returns whether all passed."""
    if not chosen:
        return True
    rows, setup = runner.run([case for _, case in chosen], jobs=jobs, with_torch=with_torch)
    for name in dict(chosen):
        own = [row for (suite, _), row in zip(chosen, rows, strict=True) if suite == name]
        # The docs' results are only ever replaced by a whole set.
        if folder and (folder != results.FOLDER or not any("failure" in row for row in own)):
            print(f"Wrote {results.save(folder, name, setup, own)}")
        for row in own:
            if "failure" in row:
                print(f"{name} {row['workload']} {row['dtype']} failed: {row['failure']}", file=sys.stderr)
        print(results.suite(name).report([row for row in own if "failure" not in row]), end="\n\n")
    return not any("failure" in row for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Times pallas_ops beside its peers.")
    parser.add_argument("--op", nargs="+", choices=results.suite_names(), help="suites to run (default: all)")
    parser.add_argument("--workload", nargs="+", help="only these workloads")
    parser.add_argument("--dtype", nargs="+", help="only these dtypes")
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="processes that compile")
    parser.add_argument("--no-torch", action="store_true", help="leave out the PyTorch peers")
    parser.add_argument(
        "--output", type=Path, help="folder for the results (default: benchmarks/results, for a full suite only)"
    )
    parser.add_argument("--report", action="store_true", help="only rewrite the docs from benchmarks/results")
    args = parser.parse_args()
    if args.report:
        report.write_docs()
        return 0

    chosen = [
        (name, case)
        for name in args.op or results.suite_names()
        for case in results.suite(name).cases()
        if case.workload in (args.workload or [case.workload]) and case.dtype in (args.dtype or [case.dtype])
    ]
    for field, asked in (("workload", args.workload), ("dtype", args.dtype)):
        if missing := set(asked or ()) - {getattr(case, field) for _, case in chosen}:
            parser.error(f"no chosen case has the {field} {', '.join(sorted(missing))}")
    if not has_gpu():
        sys.exit("The benchmark needs an NVIDIA GPU, and this machine has none. Recorded results are in docs/speed.md.")
    if not args.no_torch and not importlib.util.find_spec("torch"):
        sys.exit('The PyTorch peers need `pip install ".[benchmark]"`. Or pass --no-torch.')

    partial = args.workload or args.dtype or args.no_torch
    folder = args.output or (None if partial else results.FOLDER)
    together = [(name, case) for name, case in chosen if not getattr(results.suite(name), "ALONE", False)]
    alone = [pair for pair in chosen if pair not in together]
    return int(not (measure(together, folder, args.jobs, not args.no_torch) and measure(alone, folder, 1, False)))


if __name__ == "__main__":
    sys.exit(main())
