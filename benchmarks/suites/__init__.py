"""One module a suite. Each has `TABLES`, the cases of each table by its name, and a page in docs/speed."""
