"""Writes the recorded results into the docs: a table between each suite's markers, and a chart."""

import re
from pathlib import Path
from typing import Any

from benchmarks import results
from benchmarks.case import Row

DOCS = Path(__file__).parent.parent / "docs"
PAGE = DOCS / "speed.md"


def chart_of(name: str) -> Any:
    """The function that draws a suite's rows on a figure, or None if the suite has no chart."""
    return getattr(results.suite(name), "chart", speedup_bars)


def section(name: str, record: Row) -> str:
    versions = f"JAX {record['jax']}" + (f", PyTorch {record['torch']}" if "torch" in record else "")
    source = f"`python -m benchmarks --op {name}` on one {record['card']}, {record['date']}, {versions}."
    image = [f"![{name} speed-ups](charts/{name}.svg)"] if chart_of(name) else []
    return "\n\n".join([source, *image, results.suite(name).report(record["rows"])])


def page() -> str:
    """The speed page with every generated section up to date."""
    text = PAGE.read_text()
    for name, record in results.recorded().items():
        found = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", text, re.DOTALL)
        if not found:
            raise ValueError(f"{PAGE} has no <!-- {name} --> section")
        text = f"{text[: found.start(1)]}{section(name, record)}\n{text[found.end(1) :]}"
    return text


def speedup_bars(rows: list[Row], figure: Any) -> None:
    """The chart of a suite that has no `chart` function of its own."""
    workloads, dtypes = (list(dict.fromkeys(row[key] for row in rows)) for key in ("workload", "dtype"))
    figure.set_size_inches(8, 1 + 0.2 * len(workloads) * len(dtypes))
    axes, height = figure.subplots(), 0.8 / len(dtypes)
    for i, dtype in enumerate(dtypes):
        own = [row for row in rows if row["dtype"] == dtype]
        places = [workloads.index(row["workload"]) - 0.4 + (i + 0.5) * height for row in own]
        bars = axes.barh(places, [row["speedup"] for row in own], height, label=dtype)
        axes.bar_label(bars, fmt="%.2f×", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(workloads)), workloads)
    axes.set(xlabel="speed-up over the best peer", ylim=(len(workloads) - 0.5, -0.5), xmargin=0.1)
    figure.legend(loc="outside upper center", ncols=len(dtypes), frameon=False)


def write_docs() -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.hashsalt": "pallas_ops", "svg.fonttype": "none"})
    PAGE.write_text(page())
    (DOCS / "charts").mkdir(exist_ok=True)
    for name, record in results.recorded().items():
        if chart := chart_of(name):
            figure = Figure(layout="constrained")
            chart(record["rows"], figure)
            figure.savefig(DOCS / "charts" / f"{name}.svg", metadata={"Date": None})
