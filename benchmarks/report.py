"""Writes the recorded results into the docs, between `<!-- name -->` and `<!-- end -->`."""

import re
from pathlib import Path

from benchmarks import results, summary, tables

DOCS = Path(__file__).parent.parent / "docs"
_MOST_ROWS = 40
_SLOWEST = 10  # how many rows of a longer table are shown


def _section(table: results.Table) -> str:
    command = f"`python -m benchmarks --op {table.name}`"
    rows = [row for _, row in table.recorded()]
    if not rows:
        return f"{command} has not been recorded."

    def distinct(key: str) -> str:
        return " or ".join(sorted({row.run[key] for row in rows if key in row.run}))

    torch = f" and PyTorch {distinct('torch')}" if any(case.has_torch_peer for case, _ in table.recorded()) else ""
    sentences = [f"{command} measured this on one {distinct('card')}, with JAX {distinct('jax')}{torch}."]
    if len(rows) < len(table.cases):
        sentences.append(f"Only {len(rows)} of its {len(table.cases)} rows are recorded.")
    sentences.append(tables.over_floor(rows))
    if len(rows) > _MOST_ROWS:
        sentences.append(f"Of its {len(rows)} rows, these gain least.")
        rows = sorted(rows, key=lambda row: row.speedup or 0)[:_SLOWEST]
    return f"{' '.join(filter(None, sentences))}\n\n{tables.of_rows(rows)}"


def pages() -> dict[Path, str]:
    """The text of each page, with its generated sections up to date."""
    sections = [(DOCS / "speed.md", "summary", summary.speedups()), (DOCS / "speed.md", "lost", summary.lost())]
    sections += [(DOCS / "speed" / f"{table.suite}.md", table.name, _section(table)) for table in results.tables()]
    texts = {path: path.read_text() for path, _, _ in sections}
    for path, name, content in sections:
        found = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", texts[path], re.DOTALL)
        if not found:
            raise ValueError(f"{path} has no <!-- {name} --> section")
        texts[path] = f"{texts[path][: found.start(1)]}{content}\n{texts[path][found.end(1) :]}"
    return texts


def write_docs() -> None:
    for path, text in pages().items():
        path.write_text(text)
    summary.draw(DOCS / "charts" / "summary.svg")
