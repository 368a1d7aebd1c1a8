"""The start of a Python that the hook would miss: it runs the hook, and then what the command line asked for.

Its arguments are `-c`, `-m`, `-` or `file`, and then what would have followed on that command line.
"""

import os
import runpy
import sys
from importlib.machinery import SourceFileLoader

_mode, _target = sys.argv.pop(1), sys.argv.pop(1)
_main = vars(sys.modules["__main__"])
# With -c, the working directory is first on the path, where it could hide a module that the hook needs.
_has_own_folder = sys.path[:1] == [""]
del sys.path[:_has_own_folder]
if "evalfleet._boundary.children.handover" not in sys.modules:
    runpy.run_path(globals()["site"] + "/sitecustomize.py")
if _has_own_folder:
    _first = {"file": os.path.dirname(os.path.realpath(_target)), "-m": os.getcwd()}  # noqa: PTH109, PTH120
    sys.path.insert(0, _first.get(_mode, ""))

sys.argv[0] = _mode if _mode == "-c" else _target
if _mode == "-m":
    runpy.run_module(_target, run_name="__main__", alter_sys=True)
elif _mode != "file":
    exec(compile(_target if _mode == "-c" else sys.stdin.read(), "<string>", "exec"), _main)
elif _target.endswith(".py"):
    sys.dont_write_bytecode, _was = True, sys.dont_write_bytecode
    _main["__file__"] = os.path.abspath(_target)  # noqa: PTH100
    _code = SourceFileLoader("__main__", _main["__file__"]).get_code("__main__")
    sys.dont_write_bytecode = _was
    exec(_code or "", _main)
else:
    runpy.run_path(_target, run_name="__main__")
