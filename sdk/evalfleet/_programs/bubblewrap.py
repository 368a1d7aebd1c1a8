"""The sandbox on bubblewrap: new namespaces, a few folders, and no network but loopback.

The gateway's sockets are made inside, by `enter.py`, and handed out. So nothing relays, and no port opens on the host.
"""

import functools
import ipaddress
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from evalfleet._boundary.children import programs
from evalfleet._boundary.request import Address, canonical_host
from evalfleet._programs import mounts
from evalfleet._programs.program import CannotRun
from evalfleet._programs.sandbox import Job, Started, spawn

WORKDIR = "/trial"
"""Where the program finds its folder. Agents tell the model where they are, and a replay needs the same words."""
_GATEWAY = ("127.0.0.1", 18750)
_AUTHORITIES = "/etc/evalfleet-authorities.pem"
_KEPT_VARIABLES = ("PATH", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ", "JAVA_HOME")
_VARIABLES = {
    "HOME": "/tmp/home",
    "LANG": "C.UTF-8",
    "DO_NOT_TRACK": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
}
_NAMESPACES = (
    *("--unshare-all", "--unshare-user", "--die-with-parent", "--new-session", "--hostname", "sandbox"),
    # The one capability is for listening on port 443, in a network that has nothing else.
    *("--cap-drop", "ALL", "--cap-add", "CAP_NET_BIND_SERVICE"),
    *("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--dir", "/tmp/home"),
)
_MAX_LISTENERS = 200
"""A message carries at most 253 descriptors. Any more addresses are reached through the proxy."""
_OR_WITHOUT = "or pass sandbox=False to run the program with this user's access to files"


class Bubblewrap:
    def check(self) -> None:
        _check(shutil.which("bwrap"))

    def start(self, job: Job) -> Started:
        self.check()
        return _start(job)


@functools.cache
def _check(bwrap: str | None) -> None:
    if sys.platform != "linux":
        raise CannotRun(f"The sandbox needs Linux and bubblewrap. Use a Linux worker, {_OR_WITHOUT}.")
    if bwrap is None:
        raise CannotRun(
            f"The sandbox needs bubblewrap. Install that package, as with `apt install bubblewrap`, {_OR_WITHOUT}."
        )
    tried = spawn([bwrap, *_NAMESPACES, *mounts.system(), "true"], {"PATH": os.defpath}, Path("/"))
    _, said = tried.communicate()
    if tried.returncode:
        raise CannotRun(
            f"bubblewrap is not permitted here ({said.decode(errors='replace').strip()}). "
            f"Permit user namespaces, as docs/how-to/programs.md shows for containers and Ubuntu, {_OR_WITHOUT}."
        )


def _start(job: Job) -> Started:
    program = job.program
    argv = [program.executable(), *program.argv[1:]]
    places, hosts = _places(job.addresses)
    ours, theirs = socket.socketpair()
    with ours:
        with theirs, ExitStack() as files:
            authorities, names = _in_memory(programs.authorities(), files), _in_memory(hosts.encode(), files)
            options = [
                *_NAMESPACES,
                *("--file", str(authorities), _AUTHORITIES, "--file", str(names), "/etc/hosts"),
                *mounts.arguments(program, argv[0], job.folder, _sockets(job.addresses)),
                *("--bind", str(job.folder), WORKDIR, "--chdir", WORKDIR, "--remount-ro", "/", "--clearenv"),
                *(word for pair in _environment(job).items() for word in ("--setenv", *pair)),
            ]
            # In a file, since any user can read a command line.
            given = _in_memory(b"".join(os.fsencode(word) + b"\0" for word in options), files)
            listening = ",".join(f"{host}:{port}" for host, port in places)
            entering = [sys.executable, "-I", "-S", "-c", _entering(), str(theirs.fileno()), listening]
            command = [shutil.which("bwrap") or "bwrap", "--args", str(given), *entering, *argv]
            process = spawn(command, {}, job.folder, authorities, names, given, theirs.fileno())
        descriptors = socket.recv_fds(ours, 1, len(places), socket.MSG_CMSG_CLOEXEC)[1]
    listeners = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    if len(listeners) < len(places):
        raise CannotRun(f"The sandbox did not start: {_why(process)}")
    for listener in listeners:
        listener.set_inheritable(False)
    return Started(process, dict(zip(listeners, places.values(), strict=True)))


def _why(process: "subprocess.Popen[bytes]") -> str:
    process.kill()
    return process.communicate()[1].decode(errors="replace").strip() or "it was ended."


def _environment(job: Job) -> dict[str, str]:
    url = f"http://{Address(*_GATEWAY)}"
    kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    # Loopback is the program's own, unless all of the host's is allowed.
    is_hosts = any(
        port is None and canonical_host(host) in ("localhost", "*") for host, port in job.addresses
    )
    proxies = programs.proxy_variables(url, _AUTHORITIES, "" if is_hosts else "localhost,127.0.0.1,::1")
    return job.variables(_VARIABLES | kept, url) | proxies


def _places(addresses: Iterable[Address]) -> tuple[dict[tuple[str, int], Address | None], str]:
    """Return where to listen inside for each address, and the `/etc/hosts` that leads there."""
    places: dict[tuple[str, int], Address | None] = {_GATEWAY: None}
    names = {"localhost": "127.0.0.1"}
    for address in addresses:
        host = canonical_host(address.host)
        # A bare word may be a tool's name, which is no reason to have a host of that name.
        if host.startswith(("/", "@")) or set(host) & set("*?[ \n") or not (address.port or "." in host):
            continue
        try:
            inside = host if ipaddress.ip_address(host) in ipaddress.ip_network("127.0.0.0/8") else None
        except ValueError:
            inside = names.setdefault(host, str(ipaddress.ip_address("127.77.0.0") + len(names)))
        for port in [address.port] if address.port else [80, 443]:
            if inside and port < 2**16 and len(places) < _MAX_LISTENERS:
                places.setdefault((inside, port), Address(address.host, port))
    return places, "127.0.0.1 localhost sandbox\n" + "".join(f"{ip} {name}\n" for name, ip in names.items())


def _sockets(addresses: Iterable[Address]) -> Iterator[Path]:
    paths = (Path(host) for host, _ in addresses if host.startswith("/"))
    return filter(Path.is_socket, paths)


def _in_memory(content: bytes, files: ExitStack) -> int:
    file = files.enter_context(os.fdopen(os.memfd_create("sandbox"), "wb"))
    file.write(content)
    file.seek(0)
    return file.fileno()


@functools.cache
def _entering() -> str:
    return Path(__file__).with_name("enter.py").read_text()
