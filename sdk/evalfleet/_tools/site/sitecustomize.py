"""The start-up hook that blocks stubbed import paths in a child. The guard puts this folder on its PYTHONPATH."""

import importlib.util
import os
import sys
from importlib.machinery import PathFinder

# The child may be another Python, which has no evalfleet.
if importlib.util.find_spec("evalfleet"):
    from evalfleet._tools.paths import block_paths

    block_paths()

# This file hides any other of its name, which must still run.
_folder = os.path.dirname(__file__)  # noqa: PTH120
_spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != _folder])
if _spec and _spec.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["sitecustomize"])
