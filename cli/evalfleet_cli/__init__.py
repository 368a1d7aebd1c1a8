"""The `evalfleet` command."""

import sys

# Here, since every way of starting the command imports this before anything that needs POSIX.
if sys.platform == "win32":
    print("The evalfleet command needs Linux or macOS, so on Windows run it in WSL.", file=sys.stderr)
    sys.exit(2)
