"""A worker's checkouts, and the pieces that it keeps for later ones."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from evalfleet_core.client.snapshots import Snapshots
from evalfleet_core.snapshots import compress, digest_of
from evalfleet_workers.project import cache
from evalfleet_workers.project.cache import Checkout
from tests.support.snapshots import stored


class Counting(Snapshots):
    fetched = ()

    def frames(self, digests):
        self.fetched = {*self.fetched, *digests}
        return super().frames(digests)


def contents_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_pieces_are_fetched_once_and_again_only_if_they_are_spoilt(tmp_path, registry):
    contents = {name: name.encode() for name in ("intact", "swapped", "garbled", "removed")}
    code, folder = stored(registry, contents), tmp_path / "cache"
    with closing(Checkout(Snapshots(registry), folder, code, keep=True)) as first:
        (first.root / "intact").write_text("spoilt")
        (first.root / "extra").touch()
        (folder / "pieces" / digest_of(b"swapped")).write_bytes(compress(b"other"))
        (folder / "pieces" / digest_of(b"garbled")).write_bytes(b"?")
        (folder / "pieces" / digest_of(b"removed")).unlink()

        with closing(Checkout(source := Counting(registry), folder, code, keep=True)) as second:
            assert contents_of(second.root) == contents
            assert source.fetched == {digest_of(name) for name in (b"swapped", b"garbled", b"removed")}
        assert (first.root / "extra").exists()
    assert os.listdir(folder) == ["pieces"]  # noqa: PTH208


def test_the_least_recently_used_pieces_are_evicted(tmp_path, registry, monkeypatch):
    monkeypatch.setattr(cache, "KEPT_BYTES", 250_000)
    files = [random.Random(seed).randbytes(100_000) for seed in range(3)]
    for age, index in enumerate([0, 1, 0, 2]):
        Checkout(
            Snapshots(registry), tmp_path / "cache", stored(registry, {"a": files[index]}), keep=True
        ).close()
        os.utime(tmp_path / "cache/pieces" / digest_of(files[index]), (age, age))
    assert [(tmp_path / "cache/pieces" / digest_of(file)).exists() for file in files] == [True, False, True]


def test_workers_that_share_a_folder_sweep_only_what_the_dead_left(tmp_path, registry):
    contents, folder = {f"{number}.py": b"%d" % number for number in range(30)}, tmp_path / "cache"
    code = stored(registry, contents)
    for name in (f"{code['digest'][:12]}-0", "0" * 64, "mine"):
        (folder / name).mkdir(parents=True)
        (folder / name / "left.py").touch()

    def read(_):
        with closing(Checkout(Snapshots(registry), folder, code, keep=True)) as checkout:
            return contents_of(checkout.root)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(read, range(18))) == [contents] * 18
    assert {path.name for path in folder.iterdir()} == {"pieces", "mine"}


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("../out.py", {}),
        ("{}/out.py", {}),
        ("../../out.py", {"place": "svc"}),
        ("out.py", {"place": "../.."}),
        ("out.py", {"digest": "../out"}),
    ],
)
def test_nothing_is_written_outside_a_checkout(tmp_path, registry, name, code):
    code = stored(registry, {"fine.py": b"1", name.format(tmp_path): b"2"}) | code
    with pytest.raises(ValueError, match=r"outside itself|not a snapshot's digest"):
        Checkout(Snapshots(registry), tmp_path / "cache", code, keep=False)
    assert not list(tmp_path.rglob("*.py"))
