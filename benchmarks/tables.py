"""Markdown tables of results."""

import statistics
from collections.abc import Mapping, Sequence

from benchmarks.rows import OURS, WAYS, Row

type Line = dict[str, str]  # a cell for each heading

_LAYOUTS = ("first", "nchw", "batch-major")  # variants that hold the plain row's data in another order
_FIGURES = {  # each one's heading, and its unit
    "gb_per_second": ("GB/s", 1),
    "peak_bytes": ("Peak MB", 1e6),
    "workspace_bytes": ("Of it, cuBLAS's", 1e6),
    "scratch_bytes": ("Scratch MB", 1e6),
    "scratch_over_input": ("Scratch / input", 1),
    "compile_s": ("Compile, s", 1),
    "lower_s": ("Tracing and lowering, s", 1),
}


def markdown(lines: Sequence[Line]) -> str:
    """The lines have the same headings. A column that is empty in all of them is left out."""
    headings = [heading for heading in lines[0] if any(line[heading] for line in lines)]
    cells = [[line[heading] for heading in headings] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in [headings, ["---"] * len(headings), *cells])


def _number(value: float) -> str:
    if value >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def _beside_best_peer(row: Row, figure: str, unit: float) -> str:
    ours = row.ours(figure)
    if ours is None:
        return ""
    least, peer = row.best_peer(figure)
    return f"{_number(ours / unit)} against {_number(least / unit)}" if peer else _number(ours / unit)


def of_rows(rows: Sequence[Row], recorded: Mapping[str, Row] | None = None) -> str:
    """A line for each row, with a column for each contender and figure. `recorded` are older rows to compare with."""
    timed = [who for row in rows for way in WAYS for who in row.figures.get(way[0], {})]
    plain_rows = {(row.workload, row.dtype): row for row in rows if not row.variant}

    def line(row: Row) -> Line:
        def time_over(other: Row | None) -> str:
            return f"{row.our_time / other.our_time:.2f}×" if other else ""

        def times(contender: str) -> str:
            return ", or ".join(" + ".join(map(_number, parts)) for parts in row.times(contender))

        speedup = f"{row.speedup:.2f}×" if row.speedup else ""
        plain = plain_rows.get((row.workload, row.dtype)) if row.variant in _LAYOUTS else None
        return {
            "Workload": row.stem,
            "Shape": row.shape,
            "Dtype": row.dtype,
            **{f"{contender}, µs": times(contender) for contender in [OURS, *timed]},
            "Floor, µs": _number(row.floor_us) if row.floor_us else "",
            "Speed-up": f"**{speedup}**" if speedup.startswith("0") else speedup,
            "Time over the usual layout's": time_over(plain),
            "Time over the recorded one": time_over((recorded or {}).get(row.name)),
            "Path": "XLA" if row.ours("on_kernels") is False else "",
            **{heading: _beside_best_peer(row, figure, unit) for figure, (heading, unit) in _FIGURES.items()},
            "Loss gap": f"{row.loss_gap():.2%}" if len(row.losses) > 1 else "",
        }

    return markdown([line(row) for row in rows])


def over_floor(rows: Sequence[Row]) -> str:
    """A sentence, if the rows have floors."""
    ratios = [row.our_time / row.floor_us for row in rows if row.floor_us]
    if not ratios:
        return ""
    return f"Our median time is {statistics.median(ratios):.2f} times the floor, and the worst {max(ratios):.1f} times."
