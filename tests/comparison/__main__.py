"""Compares random calls of every op with float64, on the GPU if there is one and else in the interpreter."""

import argparse
import os
import sys

import jax

from pallas_ops._core.card import CARDS
from tests.comparison import OPS, Draw, workers


def main():
    parser = argparse.ArgumentParser("python -m tests.comparison", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=[*OPS], help="repeat one to draw it more often")
    parser.add_argument("--card", choices=CARDS, help="run this card's plans")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--candidates", type=int, default=8, help="draws to plan for each one that runs")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--replay", type=int, nargs="+", metavar="SEED", help="run only these cases of the first op")
    args = parser.parse_args()
    if not args.replay:
        sys.exit(bool(workers.run(args)))
    for seed in args.replay:
        print(draw := Draw(args.ops[0], seed, jax.default_backend() == "gpu", args.card), flush=True)
        draw.check()


if __name__ == "__main__":
    main()
