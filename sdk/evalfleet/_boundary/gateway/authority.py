"""The certificate authority by which the gateway reads a program's HTTPS requests.

Each process makes its own, and only the programs that it starts are told to trust it.
"""

import functools
import ssl
import threading
from collections.abc import Iterable
from pathlib import Path

import certifi
import trustme

_lock = threading.Lock()
_made = functools.cache(functools.partial(trustme.CA, organization_name="evalfleet"))


def _authority() -> trustme.CA:
    with _lock:
        return _made()


def bundle(files: Iterable[str]) -> bytes:
    """Return our certificate, and for a tunnel to an allowed host, the system's and those in these files."""
    usual = ssl.get_default_verify_paths().cafile or certifi.where()
    theirs = (Path(file).read_bytes() for file in dict.fromkeys([usual, *files]) if Path(file).is_file())
    return b"\n".join([_authority().cert_pem.bytes(), *theirs])


@functools.lru_cache(maxsize=256)
def posing_as(host: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    _authority().issue_cert(host).configure_cert(context)
    return context
