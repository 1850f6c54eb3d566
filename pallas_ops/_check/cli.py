"""The check's command line and its report."""

import argparse
import json
import math
import platform
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from importlib.metadata import version
from typing import Any

import jax
from tqdm import tqdm

import pallas_ops
from pallas_ops._check import cases, measure
from pallas_ops._core import devices


def _machine(device: Any) -> dict[str, Any]:
    facts = {"device": device.device_kind}
    if card := devices.card_of(device):
        facts |= {"capability": device.compute_capability, "multiprocessors": card.multiprocessors}
        facts["driver"] = " ".join(device.client.platform_version.split())
    facts |= {"pallas_ops": pallas_ops.__version__, "jax": version("jax"), "jaxlib": version("jaxlib")}
    return facts | {"python": platform.python_version()}


def _line(result: measure.Result) -> str:
    start = f"{result.name:<36} {result.dtype:<9} {result.status:<9}"
    if result.kernels_us is None or result.xla_us is None:
        return f"{start} {result.note}"
    ratio = result.xla_us / result.kernels_us
    return f"{start} {result.error:>10.1e} {result.kernels_us:>12,.0f} {result.xla_us:>9,.0f} {ratio:>8.1f}"


def _results() -> list[measure.Result]:
    """Everything is compiled first, because XLA's autotuning would disturb the timings."""
    with ThreadPoolExecutor(4) as pool:
        programs = [measure.compile_both(case, pool) for case in cases.CASES]
        for program in tqdm(programs, "compiling", leave=False):
            wait([program])
    return list(map(measure.compare, tqdm(cases.CASES, "comparing", leave=False), programs))


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 if every result matches, 1 if any does not, and 2 if there is no GPU to check."""
    description = "Compares each op's values and gradients with XLA's on this machine's GPU, and times both."
    parser = argparse.ArgumentParser(prog="python -m pallas_ops.check", description=description)
    parser.add_argument("--json", action="store_true", help="print the report as JSON, to share")
    args = parser.parse_args(argv)

    device = jax.local_devices()[0]
    machine, obstacle = _machine(device), devices.obstacle(device)
    if obstacle and device.platform == "cpu":
        obstacle += '. If this machine has one, install JAX for it: pip install "jax[cuda13]"'
    if not args.json:
        print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
    results = [] if obstacle else _results()
    failed = [result for result in results if result.status in ("mismatch", "error")]
    if args.json:
        rows = [{k: None if v == math.inf else v for k, v in result._asdict().items()} for result in results]
        print(json.dumps({**machine, "obstacle": obstacle, "results": rows}, indent=1))
    elif obstacle:
        print(f"Nothing to check: {obstacle}.", file=sys.stderr)
    else:
        print(f"\n{'forward and backward':<56} {'difference':>10} {'kernels, us':>12} {'XLA, us':>9} {'speed-up':>8}")
        print(*map(_line, results), sep="\n")
        print(f'\n{len(failed)} failed. Pass implementation="xla" to those ops.' if failed else "\nAll match.")
    return 2 if obstacle else 1 if failed else 0
