"""Starting quickly. A command spends most of its CPU on imports, and much of that on looking for garbage."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_own_process = False


def own_process() -> None:
    """Declare that none of the user's code will run in this process."""
    global _own_process
    _own_process = True
    # The interpreter would take every module apart on its way out.
    atexit.register(gc.freeze)


@contextmanager
def importing() -> Iterator[None]:
    """Collect no garbage within the block. In our own process, never look at what it made again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if _own_process:
            gc.freeze()
        if was_enabled:
            gc.enable()
