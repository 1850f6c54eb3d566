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


def bold_if(loses: bool, value: Any) -> str:
    return f"**{_cell(value)}**" if loses else _cell(value)


def speedup(row: Row) -> str:
    return bold_if(round(row["speedup"], 2) < 1, f"{row['speedup']:.2f}×")
