"""One module a suite. Each has `cases() -> list[Case]` and `report(rows) -> str`, its Markdown table.

A suite that measures compile times sets `ALONE`. Each case then has a process of its own, and compiles in its turn.
"""
