"""Runs the `reelvec` command as `python -m reelvec`."""

from reelvec.cli import main

main()
