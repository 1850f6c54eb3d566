"""The recorded speed-ups in a few lines, as a table and as a chart."""

import statistics
from typing import Any

from benchmarks import results, tables
from benchmarks.case import Row, name_of

_TICKS = (1, 2, 5, 10, 20, 50, 100)


def _lines(recorded: dict[str, list[Row]]) -> list[Row]:
    def speedups(name: str) -> list[float]:
        rows = [row for row in recorded.get(name, []) if row["workload"] != "dense"]  # not grouped, so it runs on XLA
        return [row["speedup"] for row in rows if name != "adamw" or row["variant"] == "step"]

    def span(key: str) -> str:
        values = [row[key] for row in recorded["gru_sweep"]]
        return f"{min(values):,} to {max(values):,}"

    models: dict[str, list[float]] = {}
    for row in results.suite("models").comparisons(recorded["models"]):
        if row["side"] != results.suite("models").EDITED:
            models.setdefault(name_of(row), []).append(row["speedup"])
    best = "The best of XLA and PyTorch"
    lines = [
        ("`gru`, typical layers", best, speedups("gru")),
        (f"`gru`, batches of {span('batch')}, {span('hidden')} units", "An unrolled `lax.scan`", speedups("gru_sweep")),
        ("`lstm`, typical layers", best, speedups("lstm")),
        ("`lstm`, over such batches and widths", "An unrolled `lax.scan`", speedups("lstm_sweep")),
        ("`causal_conv1d`", best, speedups("causal")),
        ("`conv2d`, depthwise and grouped", best, speedups("conv")),
        ("3-D, transposed, long and NCHW layers", best, speedups("conv_wide")),
        ("timm's grouped layers", "The best of XLA and shifted slices", speedups("conv_sweep")),
        ("`adaptive_avg_pool2d`", best, speedups("pool")),
        ("`adamw`, as `tx.step`", "The best of optax and PyTorch", speedups("adamw")),
        (f"Training steps of {len(models)} whole models", "Their own libraries", list(map(min, models.values()))),
    ]
    return [{"what": what, "peer": peer, "speedups": own} for what, peer, own in lines if own]


def table(recorded: dict[str, list[Row]]) -> str:
    def figures(row: Row) -> str:
        ends = min(row["speedups"]), max(row["speedups"]), statistics.geometric_mean(row["speedups"])
        return "{} to {}, geometric mean {}".format(*(f"{x:.{0 if x >= 9.95 else 1}f}×" for x in ends))

    columns = {"On an H100, gradients included": "what", "Against": "peer", "Speed-up": figures}
    return tables.table(_lines(recorded), columns)


def chart(recorded: dict[str, list[Row]], figure: Any) -> None:
    lines = _lines(recorded)
    figure.set_size_inches(8, 1 + 0.3 * len(lines))
    axes = figure.subplots()
    means = [statistics.geometric_mean(line["speedups"]) for line in lines]
    names = [f"{line['what'].replace('`', '')}: {mean:.1f}×" for line, mean in zip(lines, means, strict=True)]
    axes.barh(names, [mean - 1 for mean in means], 0.6, left=1, color="lightsteelblue")
    for place, line in enumerate(lines):
        axes.plot(line["speedups"], [place] * len(line["speedups"]), ".", color="tab:blue", markersize=4)
    axes.set(xscale="log", xlabel="speed-up on an H100: rows, and their geometric mean")
    axes.set_xticks(_TICKS, [f"{tick}×" for tick in _TICKS])
    axes.invert_yaxis()
