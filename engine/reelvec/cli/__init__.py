"""The `reelvec` command. Exit status: 0 done, 1 failed, 2 wrong usage, 3 some inputs failed."""

import signal
import sys


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as tidily as on Ctrl-C
    try:
        from reelvec.cli.app import run  # here, since Ctrl-C may come during the imports

        run()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
