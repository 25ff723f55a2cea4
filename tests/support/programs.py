"""Tests that need another program."""

import os
import shutil

import pytest


def needs_program(found, reason):
    """Skip, unless CI has promised that all is installed."""
    if not found:
        (pytest.fail if os.environ.get("REELVEC_TEST_ALL") else pytest.skip)(reason)


def program(name):
    needs_program(path := shutil.which(name), f"the program {name} is not installed")
    return path
