"""Marking the tests that need other programs."""

import os
import shutil

import pytest


def needs(*programs):
    """A mark that skips a test where one of them is missing. In CI the test runs, and fails."""
    missing = [name for name in programs if not shutil.which(name)]
    is_ci = os.environ.get("CI", "").lower() in ("true", "1")
    return pytest.mark.skipif(bool(missing) and not is_ci, reason=f"Not installed: {', '.join(missing)}")
