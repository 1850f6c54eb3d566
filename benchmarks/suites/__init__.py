"""One module a suite. Each has `cases() -> list[Case]` and `report(rows) -> str`, its Markdown table."""
