"""The `reelvec` command.

`app` lists the commands in groups, by job, as `reelvec --help` shows them. Each group is defined
in one module, which is named for the group's first command: `demo`, `index`, `embed`, `extract`
and `evals`. Only `bench` is defined elsewhere, in `reelvec_bench`. All the commands share
`options` and `output`.

A command's docstring is its help, and ends in an example.
"""

import signal
import sys


def main() -> None:
    """Run the command line. Ctrl-C and SIGTERM both end it tidily, with the exit status 130."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from reelvec.cli.app import run  # here, since Ctrl-C may come during the imports

        run()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
