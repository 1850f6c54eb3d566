"""Markdown tables of results."""

from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.case import Row


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}"
    return "" if value is None else str(value)


def table(rows: Sequence[Row], columns: Mapping[str, Any]) -> str:
    """`columns` maps each heading to a key of the rows, or to a function of a row."""
    cells = [[_cell(row.get(c) if isinstance(c, str) else c(row)) for c in columns.values()] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in [list(columns), ["---"] * len(columns), *cells])


def speedup(row: Row) -> str:
    """The speed-up, in bold where it misses the row's target or, if it has none, loses."""
    text = f"{row['speedup']:.2f}×"
    return f"**{text}**" if row["speedup"] < (row.get("target") or 1) else text


def limited(value: float, limit: float) -> str:
    """A figure, in bold where it is above its limit."""
    return f"**{_cell(value)}**" if value > limit else _cell(value)


def target(row: Row) -> str | None:
    return f"{row['target']:g}×" if row.get("target") else None
