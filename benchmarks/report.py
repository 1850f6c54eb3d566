"""Writes the recorded results into the docs: a table and a chart for each suite, and a summary."""

import re
from pathlib import Path
from typing import Any

from benchmarks import results, summary, tables
from benchmarks.case import Row, name_of

DOCS = Path(__file__).parent.parent / "docs"
PAGE = DOCS / "speed.md"
_MOST_NAMED = 8


def chart_of(name: str) -> Any:
    """The function that draws a suite's rows on a figure, or None if the suite has no chart."""
    return getattr(results.suite(name), "chart", speedup_bars)


def _run(run: Row) -> str:
    versions = f"JAX {run['jax']}" + (f", PyTorch {run['torch']}" if "torch" in run else "")
    return f"{run['card']}, {run['date']}, {versions}, [method {run['method']}](#method)"


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names) if len(names) <= _MOST_NAMED else f"{len(names)} rows"


def sources(name: str, rows: list[Row]) -> str:
    """Which rows come from which run, and which from none."""
    runs: dict[str, dict[str, None]] = {}
    for row in rows:
        runs.setdefault(_run(row["run"]), {})[name_of(row)] = None
    *smaller, largest = sorted(runs, key=lambda run: len(runs[run]))
    named = {run: list(runs[run]) for run in smaller}
    missing = [own for own in results.row_names(name) if own not in map(name_of, rows)]
    named |= {"Not measured yet": missing} if missing else {}
    command = f"`python -m benchmarks --op {name}` on one {largest}"
    lines = [f"- {run}: {_listed(names)}" for run, names in named.items()]
    return "\n".join([f"{command}, but for these rows:", "", *lines]) if lines else f"{command}."


def section(name: str, rows: list[Row]) -> str:
    image = [f"![{name} speed-ups](charts/{name}.svg)"] if chart_of(name) else []
    return "\n\n".join([sources(name, rows), *image, results.suite(name).report(rows)])


def beside_recorded(name: str, rows: list[Row]) -> str:
    """Our times beside the recorded ones, which needs no peer."""

    def ours(rows: list[Row]) -> dict[str, Row]:
        return {name_of(row): row for row in rows if row.get("side", "pallas_ops") == "pallas_ops"}

    key = next(key for key in ("ours_us", "ours", "us", "step_us", "compile_s") if key in rows[0])
    recorded = {own: row[key] for own, row in ours(results.load(results.FOLDER).get(name, [])).items()}
    columns = {
        name: name_of,
        f"Ours, {'s' if key == 'compile_s' else 'µs'}": key,
        "Recorded": lambda row: recorded.get(name_of(row)),
        "Over recorded": lambda row: f"{row[key] / then:.2f}" if (then := recorded.get(name_of(row))) else None,
        "Speed-up": lambda row: tables.speedup(row) if "speedup" in row else None,
    }
    return tables.table(list(ours(rows).values()), columns)


def _filled(path: Path, sections: dict[str, str]) -> str:
    text = path.read_text()
    for name, content in sections.items():
        found = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", text, re.DOTALL)
        if not found:
            raise ValueError(f"{path} has no <!-- {name} --> section")
        text = f"{text[: found.start(1)]}{content}\n{text[found.end(1) :]}"
    return text


def pages() -> dict[Path, str]:
    """The text of each page with its generated sections up to date."""
    recorded = results.load(results.FOLDER)
    sections = {name: section(name, rows) for name, rows in recorded.items()}
    return {PAGE: _filled(PAGE, sections | {"summary": summary.table(recorded)})}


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
    for path, text in pages().items():
        path.write_text(text)
    (DOCS / "charts").mkdir(exist_ok=True)
    recorded = results.load(results.FOLDER)
    charts: list[Any] = [(name, chart_of(name), rows) for name, rows in recorded.items()]
    for name, chart, rows in [*charts, ("summary", summary.chart, recorded)]:
        if chart:
            chart(rows, figure := Figure(layout="constrained"))
            figure.savefig(DOCS / "charts" / f"{name}.svg", metadata={"Date": None})
