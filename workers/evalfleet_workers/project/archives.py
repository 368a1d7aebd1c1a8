"""Reading what a compressed file holds, so that it can be searched for secrets."""

import bz2
import gzip
import lzma
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

MAX_UNPACKED_BYTES = 16_000_000
"""How much of one file's contents is read."""

_STREAMS: dict[bytes, Callable[[str], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_ZIP = b"PK\x03\x04"


def unpacked(file: str, start: bytes) -> Iterator[bytes]:
    """Yield the contents of a compressed file that begins with `start`, or of each member. A workbook is a zip."""
    # Each format has errors of its own for damaged or encrypted data, which is then stored as it is.
    with suppress(Exception):
        if start.startswith(_ZIP):
            room = MAX_UNPACKED_BYTES
            with zipfile.ZipFile(file) as archive:
                # The smallest first, so that a large table does not hide the settings beside it.
                for member in sorted(archive.infolist(), key=lambda member: member.file_size):
                    if room > 0:
                        with suppress(Exception), archive.open(member) as opened:
                            room -= len(contents := opened.read(room))
                            yield contents
        for magic, open_stream in _STREAMS.items():
            if start.startswith(magic):
                with open_stream(file) as stream:
                    yield stream.read(MAX_UNPACKED_BYTES)
