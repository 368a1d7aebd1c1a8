"""A secret inside a compressed file stops a snapshot, as one in a plain file does."""

import bz2
import gzip
import io
import lzma
import zipfile

import pytest

from evalfleet_core.base.errors import InputError
from evalfleet_workers.project import snapshot

KEY = "invented-0123456789"


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("other", "x")
        archive.writestr("settings", data)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "compress", [gzip.compress, bz2.compress, lzma.compress, zipped], ids=["gz", "bz2", "xz", "zip"]
)
def test_a_compressed_file_is_searched_and_a_damaged_one_is_stored(tmp_path, monkeypatch, compress):
    monkeypatch.setattr(snapshot, "known_secrets", lambda: {KEY: "SHOP_API_KEY"})
    file = tmp_path / "backup"

    def pack(contents):
        file.write_bytes(contents)
        return snapshot.pack({file: file.stat()}, tmp_path / "e.py", tmp_path)

    assert pack(compress(b"key = none\n" * 50)) != pack(compress(b"key = none\n" * 50)[:20])
    with pytest.raises(InputError, match="backup holds the secret of SHOP_API_KEY"):
        pack(compress(f"key = {KEY}\n".encode() * 50))
