"""Storing snapshots as shared pieces, freeing them, and taking over the first release's archives."""

import hashlib
import io
import random
import zipfile
from contextlib import closing

import pytest
import zstandard
from sqlalchemy import delete, func, select, text, update

from evalfleet_core.base.errors import RegistryError
from evalfleet_core.client.snapshots import Snapshots
from evalfleet_core.snapshots import (
    PIECE_BYTES,
    compress,
    decompress,
    digest_of,
    join_frames,
    snapshot_digest,
)
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.db.migrate import open_store, upgrade
from evalfleet_registry.store.experiments import snapshots
from tests.support.driver import Driver
from tests.support.snapshots import cut, stored

SHARED = random.Random(0).randbytes(PIECE_BYTES + 1)


@pytest.fixture
def database(registry, database_url):
    with closing(Database(database_url)) as database:
        yield database


def run_with(registry, code):
    return Driver(registry, plan={"trials": 1, "verify_timeout_s": 0, "cases_digest": "", "code": code}).id


def remove(database, experiment_id):
    with database.write() as conn:
        conn.execute(delete(schema.experiments).filter_by(id=experiment_id))


def contents_of(database, digest):
    with database.read() as conn:
        return {
            file.path: b"".join(map(decompress, snapshots.frames(conn, file.pieces)))
            for file in snapshots.files(conn, digest)
        }


def pieces_in(database):
    with database.read() as conn:
        return set(conn.scalars(select(schema.pieces.c.digest)))


def test_only_what_no_experiment_uses_is_freed(registry, database):
    old, new = ({"index": SHARED, "e.py": text} for text in (b"old", b"new"))
    old_code, new_code = stored(registry, old), stored(registry, new)
    first, again, last = (run_with(registry, code) for code in (old_code, old_code, new_code))

    remove(database, first)
    assert snapshots.free_unused(database) == 0
    remove(database, again)
    assert 0 < snapshots.free_unused(database) < 1000

    assert pieces_in(database) == cut(new)[1].keys()
    assert contents_of(database, new_code["digest"]) == new
    with pytest.raises(RegistryError, match="has been deleted"):
        run_with(registry, old_code)
    remove(database, last)
    assert snapshots.free_unused(database) > PIECE_BYTES
    assert pieces_in(database) == set()


def test_an_upload_keeps_its_pieces_until_it_is_given_up(registry, database):
    contents = {"index": SHARED, "e.py": b"pass"}
    listing, pieces = cut(contents)

    def freeing_meanwhile(digests):
        snapshots.free_unused(database)
        return map(pieces.get, digests)

    Snapshots(registry).send(listing, freeing_meanwhile)
    assert snapshots.free_unused(database) == 0
    assert contents_of(database, snapshot_digest(listing)) == contents

    with database.write() as conn:
        conn.execute(update(schema.snapshots).values(offered_at=schema.snapshots.c.offered_at - 7 * 3600))
    snapshots.free_unused(database)
    assert pieces_in(database) == set()


def test_a_piece_that_is_wanted_again_while_it_is_being_freed_stays(registry, database, monkeypatch):
    remove(database, run_with(registry, stored(registry, {"index": SHARED, "e.py": b"old"})))
    new, then_rest = {"index": SHARED, "e.py": b"new"}, snapshots.then_rest

    def after_an_upload(database):
        stored(registry, new)
        return then_rest(database)

    monkeypatch.setattr(snapshots, "then_rest", after_an_upload)
    snapshots.free_unused(database)
    assert pieces_in(database) == cut(new)[1].keys()


def test_what_is_no_snapshot_is_refused(registry, database):
    def send(body):
        registry.request("POST", "/fleet/v1/snapshots/pieces", body, content_type="application/octet-stream")

    for body in (b"zip", join_frames([b"plain"]), join_frames([zstandard.compress(bytes(PIECE_BYTES + 1))])):
        with pytest.raises(RegistryError, match="not a Zstandard frame"):
            send(body)
    with pytest.raises(RegistryError, match="digest is not"):
        registry.call("PUT", "snapshots/abc", [])
    for line in (b"[", b"[1]", b'["a",1,false,[[]]]'):
        send(join_frames([compress(line)]))
        with pytest.raises(RegistryError, match="listing cannot be read"):
            Snapshots(registry).send([digest_of(line)], list)
    with pytest.raises(RegistryError, match="no piece absent"):
        Snapshots(registry).frames(["absent"])
    assert snapshots.free_unused(database) == 0


def test_the_first_releases_archives_become_pieces_under_their_old_digests(database_url):
    projects = [{"index": SHARED, "é/e.py": text, "empty": b""} for text in (b"one", b"two")]
    projects.append({f"{'deep/' * 40}{number}": b"" for number in range(3000)})
    archives = [b"never a zip"]
    for contents in projects:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in contents.items():
                (member := zipfile.ZipInfo(name)).external_attr = (0o755 if name == "index" else 0o644) << 16
                archive.writestr(member, content)
        archives.append(buffer.getvalue())
    digests = [hashlib.sha256(archive).hexdigest() for archive in archives]
    with closing(Database(database_url)) as database, database.alter() as conn:
        upgrade(conn, "0001")
        for digest, archive in zip(digests, archives, strict=True):
            conn.execute(
                text("INSERT INTO snapshots VALUES (:digest, 0, :zip)"), {"digest": digest, "zip": archive}
            )

    with closing(open_store(database_url)) as database:
        assert [contents_of(database, digest) for digest in digests[1:]] == projects
        with database.read() as conn:
            files = list(snapshots.files(conn, digests[1]))
            assert conn.scalar(select(func.sum(func.length(schema.pieces.c.data)))) < 1.5 * len(SHARED)
    assert [file.executable for file in files] == [True, False, False]
    assert set(files[0].pieces) < cut(projects[0])[1].keys()
