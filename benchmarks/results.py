"""The suites, and their results as data."""

import datetime
import importlib
import json
import pkgutil
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks import suites
from benchmarks.case import Row

FOLDER = Path(__file__).with_name("results")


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


def save(folder: Path, name: str, setup: Row, rows: list[Row]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.json"
    header = json.dumps({"date": datetime.date.today().isoformat(), **setup})
    lines = ",\n".join(f"  {json.dumps(_rounded(row))}" for row in rows)
    path.write_text(f'{header[:-1]}, "rows": [\n{lines}\n]}}\n')
    return path


def recorded() -> dict[str, Row]:
    """The committed results of each suite that has some."""
    return {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}
