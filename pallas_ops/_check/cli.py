"""The check's command line and its report."""

import argparse
import json
import math
import platform
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from importlib.metadata import version

import jax
from tqdm import tqdm

import pallas_ops
from pallas_ops._check import cases, measure
from pallas_ops._core import devices

_COMPILING_THREADS = 4


def _machine(device: jax.Device) -> dict[str, str | int]:
    facts: dict[str, str | int] = {"device": device.device_kind}
    if card := devices.card_of(device):
        facts["capability"] = device.compute_capability
        facts["multiprocessors"] = card.multiprocessors
        facts["driver"] = " ".join(device.client.platform_version.split())
    facts["pallas_ops"] = pallas_ops.__version__
    facts["jax"] = version("jax")
    facts["jaxlib"] = version("jaxlib")
    facts["python"] = platform.python_version()
    return facts


def _line(result: measure.Result) -> str:
    start = f"{result.name:<36} {result.dtype:<9} {result.status:<9}"
    if result.kernels_us is None or result.xla_us is None:
        return f"{start} {result.note}"
    ratio = result.xla_us / result.kernels_us
    return f"{start} {result.error:>10.1e} {result.kernels_us:>12,.0f} {result.xla_us:>9,.0f} {ratio:>8.1f}"


def _for_json(result: measure.Result) -> dict[str, str | float | None]:
    """JSON has no infinity."""
    return {name: None if value == math.inf else value for name, value in result._asdict().items()}


def _results() -> list[measure.Result]:
    """Everything is compiled first, because XLA's autotuning would disturb the timings."""
    with ThreadPoolExecutor(_COMPILING_THREADS) as pool:
        programs = [pool.submit(measure.compile_both, case) for case in cases.CASES]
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
    machine = _machine(device)
    obstacle = devices.obstacle(device)
    if obstacle and device.platform == "cpu":
        obstacle += '. If this machine has one, install JAX for it: pip install "jax[cuda13]"'
    if not args.json:
        print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
    results = [] if obstacle else _results()
    failed = [result for result in results if result.status in ("mismatch", "error")]
    if args.json:
        rows = [_for_json(result) for result in results]
        print(json.dumps({**machine, "obstacle": obstacle, "results": rows}, indent=1))
    elif obstacle:
        print(f"Nothing to check: {obstacle}.", file=sys.stderr)
    else:
        print(f"\n{'forward and backward':<56} {'difference':>10} {'kernels, us':>12} {'XLA, us':>9} {'speed-up':>8}")
        print(*map(_line, results), sep="\n")
        print(f'\n{len(failed)} failed. Pass implementation="xla" to those ops.' if failed else "\nAll match.")
    if obstacle:
        return 2
    return 1 if failed else 0
