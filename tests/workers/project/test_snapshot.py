"""Packing a project, and sending what the registry lacks of it."""

import base64
import os
import random
import tracemalloc
from contextlib import closing

import pytest

from evalfleet_core import snapshots
from evalfleet_core.base.errors import InputError
from evalfleet_core.client.link import Link
from evalfleet_core.client.snapshots import Snapshots
from evalfleet_core.snapshots import PIECE_BYTES
from evalfleet_workers.project import snapshot
from evalfleet_workers.project.cache import Checkout
from evalfleet_workers.project.files import Project

KEY = "sk-test-4f9a1c7e2b8d4e6f9a0b"


def write(root, contents):
    for name, content in {"e.py": b"", **contents}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def pack(root, *patterns):
    """The digest, and the folder to send from."""
    (folder := root.with_suffix(".packed")).mkdir(exist_ok=True)
    found = {}
    snapshot.measure(Project(root, root / "e.py", patterns).own(), found, root / "e.py")
    return snapshot.pack(found, root / "e.py", folder), folder


@pytest.fixture
def upload(registry, monkeypatch):
    """Packs and sends a project, and gives its digest and the size of each request."""
    send, sizes = Link.send, []

    def counted(link, request, wait):
        sizes.append(len(request.content or b""))
        return send(link, request, wait)

    def upload(root):
        sizes.clear()
        digest, folder = pack(root)
        snapshot.send(registry, folder)
        return digest, list(sizes)

    monkeypatch.setattr(Link, "send", counted)
    return upload


def test_the_digest_follows_content_alone_and_a_checkout_is_the_project(tmp_path, registry, upload):
    contents = {"bin/tool": b"#!", "twice": bytes(2 * PIECE_BYTES), "new\nline": b"1", "\udce9": b"2"}
    for copy in ("one", "two"):
        (write(tmp_path / copy, contents) / "bin/tool").chmod(0o700)
        (tmp_path / copy / "out").mkdir()
    os.utime(tmp_path / "two/e.py", (0, 0))
    digest, _ = upload(tmp_path / "one")
    assert digest == pack(tmp_path / "two")[0] != pack(write(tmp_path / "two", {"e.py": b"y"}))[0]

    with closing(
        Checkout(Snapshots(registry), tmp_path / "cache", {"digest": digest}, keep=False)
    ) as checkout:
        assert {name: (checkout.root / name).read_bytes() for name in contents} == contents
        assert (checkout.root / "out").is_dir()
        assert os.access(checkout.root / "bin/tool", os.X_OK)
        assert not os.access(checkout.root / "e.py", os.X_OK)


def test_only_what_changed_is_sent_again_and_memory_stays_flat(tmp_path, registry, upload):
    large = 30_000_000
    root = write(tmp_path / "project", {f"src/{number}.py": b"%d" % number for number in range(1500)})
    (root / "index.bin").write_bytes(random.Random(0).randbytes(large))
    upload(write(tmp_path / "warm", {}))  # What the first request imports is no part of the peak.

    tracemalloc.start()
    try:
        digest, first = upload(root)
        Checkout(Snapshots(registry), tmp_path / "cache", {"digest": digest}, keep=True).close()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    _, unchanged = upload(root)
    _, edited = upload(write(root, {"src/0.py": b"edited", "src/00.py": b"added"}))

    assert peak < large / 2
    assert max(first) < 2**20 < large < sum(first)
    assert len(unchanged) == 1 and sum(unchanged) < 1000
    assert sum(edited) < 50_000


def test_a_file_that_changes_before_it_is_sent(tmp_path, registry, monkeypatch):
    root = write(tmp_path / "project", {"fresh": b"before", "old": b"x" * 100, "log": b"y" * 100})
    monkeypatch.setattr(snapshot, "COPIED_BYTES", 50)
    _, folder = pack(root)
    write(root, {"fresh": b"after", "old": b"z" * 100, "log": b"y" * 200})
    with pytest.raises(InputError, match="old changed while the run was starting"):
        snapshot.send(registry, folder)
    write(root, {"old": b"x" * 100})
    snapshot.send(registry, folder)


@pytest.mark.parametrize(
    ("limit", "value", "said"),
    [
        (
            "MAX_BYTES",
            4_000_000,
            r'files: data/large.bin \(3 MB\), small.bin \(2 MB\)(?s:.*)"!data/large.bin"',
        ),
        ("MAX_FILES", 8, r'over 8 files(?s:.*)Largest folders: data/ (?s:.*)files=\["!data"\]'),
    ],
)
def test_a_large_project_is_refused_with_what_to_exclude(tmp_path, monkeypatch, limit, value, said):
    monkeypatch.setattr(snapshots, limit, value)
    contents = {"data/large.bin": bytes(3_000_000), "small.bin": bytes(2_000_000)}
    root = write(tmp_path / "project", contents | {f"data/{number}": b"" for number in range(9)})
    with pytest.raises(InputError, match=said):
        pack(root)
    pack(root, "!data")


@pytest.mark.parametrize(
    "content",
    [KEY.encode(), bytes(PIECE_BYTES - 9) + KEY.encode(), base64.b64encode(f"user:{KEY}".encode())],
    ids=["plain", "across pieces", "base64"],
)
def test_a_file_that_holds_a_secret_is_refused(tmp_path, monkeypatch, content):
    from evalfleet_core.secrets import known

    monkeypatch.setattr(known, "_addresses", {})
    monkeypatch.setattr(known, "_seen", set())
    known.hide_variables({"SHOP_API_KEY": KEY})
    root = write(tmp_path / "project", {"notes/setup.md": content})
    with pytest.raises(InputError, match=r"notes/setup.md holds the secret of SHOP_API_KEY") as refused:
        pack(root)
    assert 'files=["!notes/setup.md"]' in str(refused.value)
    assert KEY not in str(refused.value)
    pack(root, "!notes/setup.md")
