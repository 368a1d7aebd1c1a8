"""A small disk that can really fill up."""

import errno
from pathlib import Path

from tests.support.processes import EVALFLEET, Process
from tests.support.services import ServiceMissing


class SmallDisk(Process):
    """A tmpfs on `folder`, in a mount namespace that only the commands of `enter` see. It needs no privilege."""

    def __init__(self, folder, size_mb, log):
        self.folder = Path(folder)
        mount = f'mount -t tmpfs -o size={size_mb}m tmpfs "$PWD" && echo mounted && exec sleep infinity'
        super().__init__(["unshare", "--map-root-user", "--mount", "sh", "-c", mount], cwd=folder, log=log)

    def start(self):
        try:
            super().start()
            self.wait_until(lambda: self.stdout, "the disk was mounted")
        except (OSError, AssertionError) as error:
            raise ServiceMissing(f"A tmpfs cannot be mounted here: {error}") from None
        return self

    def enter(self, cwd):
        """The start of a command line that runs `evalfleet` with this disk in place."""
        namespaces = ["--target", self.pid, "--user", "--mount", "--preserve-credentials"]
        return ["nsenter", *namespaces, "env", "-C", cwd, EVALFLEET]

    @property
    def _filler(self):
        return Path(f"/proc/{self.pid}/root{self.folder}/.filler")

    def fill(self, leaving_mb=0):
        with self._filler.open("ab", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                assert error.errno == errno.ENOSPC
            file.truncate(file.tell() - (leaving_mb << 20))

    def make_room(self):
        self._filler.unlink()
