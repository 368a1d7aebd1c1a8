"""Code snapshots made of bytes, with no project behind them."""

from evalfleet_core.client.snapshots import Snapshots
from evalfleet_core.snapshots import PIECE_BYTES, File, digest_of, listing_pieces, snapshot_digest


def cut(contents):
    """The digests of the listing's pieces, and every piece by its digest."""
    pieces, files = {}, []
    for path, content in contents.items():
        own = [content[start : start + PIECE_BYTES] for start in range(0, len(content), PIECE_BYTES)]
        pieces |= {digest_of(piece): piece for piece in own}
        files.append(File(path, len(content), False, list(map(digest_of, own))))
    listing = {digest_of(piece): piece for piece in listing_pieces(files)}
    return list(listing), pieces | listing


def stored(registry, contents):
    """Store a snapshot of these files, and give a plan's `code` for it."""
    listing, pieces = cut(contents)
    Snapshots(registry).send(listing, lambda digests: map(pieces.get, digests))
    return {"digest": snapshot_digest(listing), "eval_file": "e.py", "eval_name": "e", "left_out": []}
