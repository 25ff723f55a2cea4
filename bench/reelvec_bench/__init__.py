"""reelvec's benchmarks. Every figure stands beside a baseline that was measured in the same run.

A command in `cli` calls a module of `benchmarks`, which hands its scenarios to the `harness`.
Scenarios race reelvec against the `baselines`, on inputs from `fixtures`. The result is a JSON
report, which `report` saves, compares and draws.
"""
