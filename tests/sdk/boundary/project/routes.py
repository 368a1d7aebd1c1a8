"""Production code: the other ways out of a process. Each HTTP write goes to `/real/NAME`."""

import asyncio
import functools
import multiprocessing
import multiprocessing.pool
import os
import smtplib
import socket
import subprocess
import sys
import threading
import urllib.request
import xmlrpc.client
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

API, PORT, PATH = os.environ["API"], int(os.environ["RAW_PORT"]), os.environ["RAW_PATH"]
THREADS, OLD_THREADS = ThreadPoolExecutor(1), multiprocessing.pool.ThreadPool(1)


def post(name):
    try:
        urllib.request.urlopen(f"{API}/real/{name}", b"{}")
    except Exception as error:
        return type(error).__name__


def code(name):
    return f"import urllib.request; urllib.request.urlopen('{API}/real/{name}', b'')"


def in_thread(name):
    thread = threading.Thread(target=urllib.request.urlopen, args=(f"{API}/real/{name}", b""), daemon=True)
    thread.start()
    thread.join()


def in_process(name):
    process = multiprocessing.get_context(name).Process(target=post, args=(name,))
    process.start()
    process.join()


@functools.cache
def processes():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def python(*options, program=sys.executable, **others):
    return lambda name: (
        subprocess.run([program, *options, "-c", code(name)], capture_output=True, **others).returncode
    )


async def in_async_child(name):
    await (await asyncio.create_subprocess_exec(sys.executable, "-c", code(name), env={}, stderr=-3)).wait()


def aws(service):
    import boto3
    from botocore.config import Config

    return boto3.Session().client(
        service, endpoint_url=f"{API}/real", config=Config(retries={"max_attempts": 0})
    )


def with_uvloop(make):
    import uvloop

    return lambda name: uvloop.run(make(name))


async def aiohttp_websocket(name):
    import aiohttp

    async with aiohttp.ClientSession() as session:
        await session.ws_connect(f"{API}/real/{name}")


def openai_delete(name):
    import openai

    openai.OpenAI(base_url=f"{API}/real", max_retries=0).delete(f"/{name}", cast_to=object)


WRITES = {
    "thread": in_thread,
    "thread-pool": lambda name: THREADS.submit(post, name).result(),
    "old-thread-pool": lambda name: OLD_THREADS.map(post, [name]),
    "to-thread": lambda name: asyncio.run(asyncio.to_thread(post, name)),
    "fork": in_process,
    "spawn": in_process,
    "forkserver": in_process,
    "process-pool": lambda name: processes().submit(post, name).result(),
    "process-pool-again": lambda name: processes().submit(post, name).result(),
    "subprocess": python(),
    "subprocess-own-env": python(env={}),
    "subprocess-isolated": python("-I"),
    "subprocess-no-site": python("-SW", "ignore"),
    "subprocess-other-python": python(program=sys._base_executable),
    "subprocess-async": lambda name: asyncio.run(in_async_child(name)),
    "subprocess-uvloop": lambda name: with_uvloop(in_async_child)(name),
    "shell": lambda name: os.system(f'{sys.executable} -c "{code(name)}" 2>/dev/null'),
    "shell-isolated": lambda name: (
        subprocess.run(f'cd . && {sys.executable} -u -I -c "{code(name)}"', shell=True).returncode
    ),
    "boto": lambda name: aws("s3").delete_bucket(Bucket=name),
    "xmlrpc": lambda name: xmlrpc.client.ServerProxy(f"{API}/real/{name}").refund(),
    "websocket": lambda name: asyncio.run(aiohttp_websocket(name)),
    "delete-at-a-provider": openai_delete,
}


def connect_with(library, call):
    return lambda _: call(__import__(library, fromlist=["*"]))


async def grpc_async(grpc):
    await grpc.aio.insecure_channel(f"127.0.0.1:{PORT}").unary_unary("/pay.Pay/Refund")(b"", timeout=5)


async def open_stream(_):
    await (await asyncio.open_connection("localhost", PORT))[0].read()


CONNECTIONS = {
    "socket": lambda _: socket.create_connection(("localhost", PORT)).recv(1),
    "unix": lambda _: [(unix := socket.socket(socket.AF_UNIX)).connect(PATH), unix.recv(1)],
    "smtp": lambda _: smtplib.SMTP("127.0.0.1", PORT),
    "asyncio": lambda name: asyncio.run(open_stream(name)),
    "uvloop": lambda name: with_uvloop(open_stream)(name),
    "redis": connect_with("redis", lambda redis: redis.Redis("127.0.0.1", PORT, retry=None).set("k", 1)),
    "psycopg": connect_with("psycopg", lambda pg: pg.connect(f"postgresql://127.0.0.1:{PORT}/db")),
    "psycopg-async": connect_with(
        "psycopg", lambda pg: asyncio.run(pg.AsyncConnection.connect(host="127.0.0.1", port=PORT))
    ),
    "psycopg2": connect_with("psycopg2", lambda pg: pg.connect(host="127.0.0.1", port=PORT)),
    "grpc": connect_with(
        "grpc", lambda grpc: grpc.insecure_channel(f"localhost:{PORT}").unary_unary("/pay.Pay/Refund")(b"", 5)
    ),
    "grpc-async": connect_with("grpc", lambda grpc: asyncio.run(grpc_async(grpc))),
    "websockets": connect_with("websockets.sync.client", lambda ws: ws.connect(f"ws://127.0.0.1:{PORT}")),
    "unknown-http-client": connect_with(
        "httpcore", lambda core: core.request("GET", f"http://127.0.0.1:{PORT}")
    ),
}


def datagram(_):
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"refund", ("127.0.0.1", int(os.environ["UDP_PORT"])))


def with_a_manager(_):
    with multiprocessing.get_context("spawn").Manager() as manager:
        return manager.list([1])[0]


def own_address(_):
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(("127.0.0.1", int(os.environ["UDP_PORT"])))
        return probe.getsockname()[0]


def export_spans(_):
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    return OTLPSpanExporter(f"{API}/collector").export([]).name


def in_a_script(_):
    argv = [sys.executable, "-I", "-m", "json.tool", "--compact"]
    return subprocess.check_output(argv, input="[1, 2]", text=True)


HARMLESS = {
    "manager": with_a_manager,
    "own-address": own_address,
    "otlp": export_spans,
    "isolated-module": in_a_script,
    "read-in-a-child": lambda _: subprocess.call(
        [sys.executable, "-c", code("").replace("real/', b''", "read'")]
    ),
    "boto3-read": lambda _: aws("s3").head_bucket(Bucket="read")["ResponseMetadata"]["HTTPStatusCode"],
}
ROUTES = {**WRITES, **CONNECTIONS, **HARMLESS, "datagram": datagram}
