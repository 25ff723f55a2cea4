"""The benchmarks, each named after its `reelvec bench` command.

Each has `SCENARIOS`, its measurements by name; a `run_` function, which returns the JSON report;
and `tables`, which lays a report out for the terminal. Those with a chart also have `panels`.
"""
