"""The servers of a fleet, each on a free loopback port that it keeps across restarts."""

import os
import shutil
import signal
import socket
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import httpx
import redis

from tests.support.processes import EVALFLEET, Process, clean_env

HOST = "127.0.0.1"
_MOVABLE_CLOCK = """
    CREATE TABLE IF NOT EXISTS public.clock_steps (seconds float8);
    CREATE OR REPLACE FUNCTION public.clock_timestamp() RETURNS timestamptz LANGUAGE sql
        RETURN pg_catalog.clock_timestamp() + (SELECT make_interval(secs => sum(seconds)) FROM public.clock_steps);
    ALTER DATABASE {database} SET search_path = public, pg_catalog
"""


class ServiceMissing(Exception):
    """A server's program is not installed."""


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


class Service(Process):
    """A process that lives in `folder`, and whose `start` returns once it is ready."""

    def __init__(self, argv, folder, **options):
        super().__init__(argv, **{"cwd": folder, "log": folder} | options)

    def start(self):
        super().start()
        self.wait_until(self.ready, "it was ready")
        return self

    def ready(self):
        raise NotImplementedError


class Redis(Service):
    """Keeps nothing on disk, so it restarts empty."""

    def __init__(self, folder, *args):
        self.port = free_port()
        self.url = f"redis://{HOST}:{self.port}/0"
        super().__init__(
            [_program("redis-server"), "--bind", HOST, "--port", self.port, "--save", "", *args], folder
        )

    def client(self):
        return redis.Redis.from_url(self.url)

    def queued(self):
        """The queue and body of every message that is waiting."""
        with self.client() as client:
            return [
                (key, body) for key in client.scan_iter(_type="list") for body in client.lrange(key, 0, -1)
            ]

    def ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0


class Sentinel(Service):
    """Watches one Redis under the name `fleet`, and promotes a replica once it has been silent for half a second."""

    ready = Redis.ready

    def __init__(self, folder, primary, password, redis_password):
        self.port, settings = free_port(), Path(folder, "sentinel.conf")
        settings.parent.mkdir(parents=True)
        settings.write_text(
            f"bind {HOST}\nport {self.port}\nrequirepass {password}\n"
            f"sentinel monitor fleet {HOST} {primary.port} 1\nsentinel auth-pass fleet {redis_password}\n"
            "sentinel down-after-milliseconds fleet 500\nsentinel failover-timeout fleet 2000\n"
        )
        super().__init__([_program("redis-server"), settings, "--sentinel"], folder)


class PgBouncer(Service):
    """Pools by transaction in front of a `Postgres`, with few connections, so that each is shared."""

    ready = Redis.ready

    def __init__(self, folder, postgres):
        self.port = free_port()
        # It too refuses to run as root, and so lives beside the server's data.
        settings = postgres.cwd / f"pgbouncer-{self.port}.ini"
        settings.write_text(
            f"[databases]\n* = host={HOST} port={postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        argv = [_program("pgbouncer", "/usr/sbin"), settings]
        super().__init__(argv, folder, cwd=postgres.cwd, user=postgres._user)


class Postgres(Service):
    """A throwaway cluster, whose data survives a restart but not the end of the `with` block.

    A `durable` one has PostgreSQL's default settings, and so waits for the disk at each commit.
    """

    def __init__(self, folder, durable=False):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: float(path.parent.name))
        self._initdb = _program("initdb", *reversed(debian))
        self.port = free_port()
        # PostgreSQL refuses to run as root, and its own user cannot enter root's temporary folders.
        user = "postgres" if os.geteuid() == 0 else None
        data = Path(tempfile.mkdtemp(prefix="evalfleet-postgres-"))
        if user:
            shutil.chown(data, user)
        server = [self._initdb.resolve().with_name("postgres"), "-D", data, "-h", HOST, "-p", self.port]
        settings = [
            "--unix_socket_directories=",
            *(() if durable else ("--fsync=off", "--shared_buffers=32MB")),
        ]
        super().__init__([*server, *settings], folder, cwd=data, user=user)
        self._initdb_log = f"{folder}-initdb"

    def start(self):
        if not (self.cwd / "PG_VERSION").exists():
            argv = [
                self._initdb,
                "-D",
                ".",
                "-U",
                "postgres",
                "-A",
                "trust",
                "-E",
                "UTF8",
                "--no-locale",
                "-N",
            ]
            with Process(argv, cwd=self.cwd, log=self._initdb_log, user=self._user) as initdb:
                initdb.wait().expect(0)
        # A killed server leaves its lock behind.
        (self.cwd / "postmaster.pid").unlink(missing_ok=True)
        return super().start()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        try:
            if self.running:
                # Unlike a kill, an immediate shutdown gives the shared memory back.
                self.thaw()
                self.signal(signal.SIGQUIT)
                self.wait()
        finally:
            self.kill()
            shutil.rmtree(self.cwd)

    def url(self, database="postgres"):
        return f"postgresql://postgres@{HOST}:{self.port}/{database}"

    def connect(self, database="postgres"):
        import psycopg

        return psycopg.connect(self.url(database), autocommit=True, connect_timeout=5)

    def step_clock(self, seconds, url=None):
        """Move the clock that the registry reads in one database. The first call must come before it connects."""
        import psycopg

        with psycopg.connect(url or self.url()) as connection:
            connection.execute(_MOVABLE_CLOCK.format(database=connection.info.dbname))
            connection.execute("INSERT INTO clock_steps VALUES (%s)", [seconds])

    def ready(self):
        import psycopg

        try:
            self.connect().close()
        except psycopg.OperationalError:
            return False
        return True

    @contextmanager
    def database(self):
        """The URL of an empty database. Afterwards it is dropped, and the server is up whatever befell it."""
        name = f"test_{uuid.uuid4().hex}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        try:
            yield self.url(name)
        finally:
            self.thaw()
            if not self.running:
                self.restart()
            with self.connect() as connection:
                connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


class Serve(Service):
    """`evalfleet serve`, on SQLite in its folder unless `env` names a database."""

    def __init__(self, folder, *args, env=None):
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}"
        super().__init__([EVALFLEET, "serve", "--port", self.port, *args], folder, env=clean_env(**env or {}))

    def request(self, method, path, **options):
        return httpx.request(method, self.url + path, trust_env=False, verify=False, **options)

    def ready(self):
        try:
            return self.request("GET", "/healthz").is_success
        except httpx.TransportError:
            return False


class Worker(Process):
    """`evalfleet worker`, in an empty folder. Work may be submitted before it is ready, so none waits."""

    def __init__(self, folder, *args, concurrency=4, env=None):
        argv = [EVALFLEET, "worker", "--concurrency", concurrency, *args]
        super().__init__(argv, cwd=folder, log=folder, env=clean_env(**env or {}))


def _program(name, *folders):
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), *map(str, folders)])
    if found := shutil.which(name, path=search):
        return Path(found)
    raise ServiceMissing(f"{name} is not installed")
