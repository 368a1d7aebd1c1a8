"""The start-up hook that guards a child. The guard puts this folder on its PYTHONPATH.

The child may be another Python, which lacks evalfleet. The boundary needs only the standard library, so it is
loaded from where this file is. The rest of the SDK, which is slow to import, waits until a name of it is asked for.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

_folder = os.path.dirname(__file__)  # noqa: PTH120


def _guard() -> None:
    above = _folder.rsplit(os.sep, 4)[0]
    # In a clone, each package has a folder of its own.
    search = [above, f"{above}/../core"]
    core, sdk = (PathFinder.find_spec(name, search) for name in ("evalfleet_core", "evalfleet"))
    assert core and sdk
    sys.modules.setdefault(core.name, module_from_spec(core))
    package = module_from_spec(sdk)

    def load_for(name: str) -> object:
        if name.startswith("_") and name not in ("__all__", "__version__"):
            raise AttributeError(name)
        assert sdk and sdk.loader
        del vars(package)["__getattr__"]
        sdk.loader.exec_module(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = load_for
    sys.modules.setdefault(sdk.name, package)
    from evalfleet._boundary.children.handover import take_up_from_environment

    take_up_from_environment()


if sys.version_info >= (3, 11) and "EVALFLEET_GUARD" in os.environ:
    _guard()

# This file hides any other of its name, which must still run.
if __name__ == "sitecustomize":
    _spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != _folder])
    if _spec and _spec.loader:
        sys.modules["sitecustomize"] = module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules["sitecustomize"])
