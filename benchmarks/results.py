"""The suites, and their results as data."""

import importlib
import json
import pkgutil
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks import suites
from benchmarks.case import Row, name_of

FOLDER = Path(__file__).with_name("results")
METHOD = 2  # Raise it, and say what changed in docs/speed.md, when new rows stop being comparable with old ones.


def suite_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(suites.__path__) if not module.name.startswith("_")]


def suite(name: str) -> ModuleType:
    return importlib.import_module(f"{suites.__name__}.{name}")


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def load(folder: Path) -> dict[str, list[Row]]:
    """The rows of each suite that has some in `folder`. A row's `run` is its date, card, versions and method."""
    paths = {name: folder / f"{name}.json" for name in suite_names()}
    return {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}


def row_names(name: str) -> list[str]:
    return list(dict.fromkeys(name_of(case.label) for case in suite(name).cases()))


def save(folder: Path, name: str, rows: list[Row]) -> Path:
    """Adds rows to a suite's file, in place of all its rows of the same names. Rows that the suite has lost go."""
    order, renewed = row_names(name), set(map(name_of, rows))
    kept = [row for row in load(folder).get(name, []) if name_of(row) in order and name_of(row) not in renewed]
    merged = sorted([*kept, *rows], key=lambda row: order.index(name_of(row)))
    lines = ",\n".join(f"  {json.dumps(_rounded(row))}" for row in merged)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.json"
    path.write_text(f"[\n{lines}\n]\n")
    return path


def merge(source: Path) -> list[Path]:
    """Records the rows in another folder: all of them, or none if any is unfit."""
    if not (found := load(source)):
        raise ValueError(f"{source} holds no results")
    for name, rows in found.items():
        cases = {name_of(case.label): case for case in suite(name).cases()}
        for row in rows:
            if name_of(row) not in cases:
                raise ValueError(f"{name} has no row {name_of(row)}")
            if card := row["run"].get("planned_for"):
                raise ValueError(f"{name} {name_of(row)} was measured with --card {card}")
            if left_out := row["run"].get("left_out"):
                raise ValueError(f"{name} {name_of(row)} was measured without {' or '.join(left_out)}")
            if cases[name_of(row)].has_torch_peer and "torch" not in row["run"]:
                raise ValueError(f"{name} {name_of(row)} was measured without its PyTorch peer")
    return [save(FOLDER, name, rows) for name, rows in found.items()]
