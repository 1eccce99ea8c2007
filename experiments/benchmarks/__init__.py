"""The benchmarks behind docs/results.md. Each module's `run_cases` yields a table header and then its rows."""
