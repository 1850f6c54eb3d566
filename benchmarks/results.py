"""The suites, and their rows in files."""

import dataclasses
import functools
import importlib
import json
import pkgutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import benchmarks.suites
from benchmarks.case import Case
from benchmarks.rows import Row

FOLDER = Path(__file__).with_name("results")


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows that are shown together, where their suite's page in docs/speed has `<!-- name -->`."""

    suite: str
    name: str
    cases: Sequence[Case]

    def recorded(self) -> list[tuple[Case, Row]]:
        rows = load(FOLDER, self.suite)
        return [(case, rows[name]) for case in self.cases if (name := case.row().name) in rows]


@functools.cache
def tables() -> list[Table]:
    names = [module.name for module in pkgutil.iter_modules(benchmarks.suites.__path__) if module.name[0] != "_"]
    suites = {name: importlib.import_module(f"benchmarks.suites.{name}") for name in names}
    return [Table(suite, name, cases) for suite, module in suites.items() for name, cases in module.TABLES.items()]


@functools.cache
def row_names(suite: str) -> list[str]:
    return [case.row().name for table in tables() if table.suite == suite for case in table.cases]


def load(folder: Path, suite: str) -> dict[str, Row]:
    """The suite's rows in `folder`, by name."""
    path = folder / f"{suite}.json"
    rows = [Row(**fields) for fields in json.loads(path.read_text())] if path.exists() else []
    return {row.name: row for row in rows}


def _line(row: Row) -> str:
    """JSON with no empty field, and with five digits to a number."""
    fields = {name: value for name, value in dataclasses.asdict(row).items() if value}
    rounded = json.loads(json.dumps(fields), parse_float=lambda text: float(f"{float(text):.5g}"))
    return json.dumps(rounded, ensure_ascii=False)


def save(folder: Path, suite: str, rows: Iterable[Row]) -> None:
    """Adds rows to a suite's file, in place of those of the same names. Rows that the suite has lost go."""
    merged = load(folder, suite) | {row.name: row for row in rows}
    lines = ",\n".join(f"  {_line(merged[name])}" for name in row_names(suite) if name in merged)
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{suite}.draft"  # A run that is killed while it writes leaves the file whole.
    draft.write_text(f"[\n{lines}\n]\n")
    draft.replace(folder / f"{suite}.json")


def merge(source: Path) -> None:
    """Records the rows in another folder: all of them, or none if any is unfit."""
    found = {path.stem: load(source, path.stem) for path in source.glob("*.json")}
    if not found:
        raise ValueError(f"{source} holds no results")
    for suite, rows in found.items():
        for name, row in rows.items():
            if name not in row_names(suite):
                raise ValueError(f"{suite} has no row {name}")
            if "flag" in row.run:
                raise ValueError(f"{suite} {name} was measured with {row.run['flag']}")
    for suite, rows in found.items():
        save(FOLDER, suite, rows.values())
