"""Production code: each way to make an HTTP request, as `send(method, url, body)`, which returns the reply's bytes."""

import asyncio
import http.client
import json
import os
import urllib.request
from urllib.parse import urlsplit

import aiohttp
import httpx
import httpx2
import requests
import urllib3
import uvloop

API, TLS_API, PROXY = (os.environ[name] for name in ("API", "TLS_API", "PROXY"))
JSON = {"Content-Type": "application/json"}


def with_httpx(client):
    return lambda method, url, body: client.request(method, url, content=body, headers=JSON).content


def with_async_httpx(library, run=asyncio.run, **options):
    async def send(method, url, body):
        async with library.AsyncClient(follow_redirects=True, verify=TRUST, **options) as client:
            return (await client.request(method, url, content=body, headers=JSON)).content

    return lambda *request: run(send(*request))


def with_requests(**proxies):
    session = requests.Session()
    return lambda method, url, body: (
        session.request(method, url, data=body, headers=JSON, proxies=proxies).content
    )


def with_urllib(**proxies):
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler(proxies), urllib.request.HTTPSHandler(context=TRUST)
    )
    return lambda method, url, body: opener.open(
        urllib.request.Request(url, body, JSON, method=method)
    ).read()


def with_http_client(method, url, body):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.connect()
    connection.request(method, urlsplit(url).path, body, JSON)
    return b"".join(connection.getresponse())


def with_aiohttp(run=asyncio.run, **options):
    async def send(method, url, body):
        async with aiohttp.request(method, url, data=body, headers=JSON, ssl=TRUST, **options) as response:
            return (
                await response.read() if options else b"".join([c async for c in response.content.iter_any()])
            )

    return lambda *request: run(send(*request))


TRUST = httpx.create_ssl_context()
POOL = urllib3.PoolManager()
CLIENTS = {
    "httpx": (API, with_httpx(httpx.Client(follow_redirects=True, verify=TRUST))),
    "httpx-tls-proxy": (TLS_API, with_httpx(httpx.Client(follow_redirects=True, verify=TRUST, proxy=PROXY))),
    "httpx-async-tls": (TLS_API, with_async_httpx(httpx)),
    "new-httpx-tls": (TLS_API, with_httpx(httpx2.Client(follow_redirects=True, verify=TRUST))),
    "new-httpx-async-proxy": (API, with_async_httpx(httpx2, proxy=PROXY)),
    "new-httpx-uvloop": (API, with_async_httpx(httpx2, uvloop.run)),
    "requests": (API, with_requests()),
    "requests-proxy": (API, with_requests(http=PROXY)),
    "requests-tls-proxy": (TLS_API, with_requests(https=PROXY)),
    "urllib-three": (API, lambda method, url, body: POOL.request(method, url, body=body, headers=JSON).data),
    "urllib-tls": (TLS_API, with_urllib()),
    "urllib-proxy": (API, with_urllib(http=PROXY)),
    "urllib-tls-proxy": (TLS_API, with_urllib(https=PROXY)),
    "http-client": (API, with_http_client),
    "aiohttp": (API, with_aiohttp()),
    "aiohttp-tls-proxy": (TLS_API, with_aiohttp(proxy=PROXY)),
    "aiohttp-uvloop": (TLS_API, with_aiohttp(uvloop.run)),
}

# As production code does, it has connections open before anything is evaluated.
for base, send in CLIENTS.values():
    send("GET", f"{base}/health", None)


def request(client, method, path, body=None):
    base, send = CLIENTS[client]
    return send(method, base + path, None if body is None else json.dumps(body).encode()).decode(
        errors="replace"
    )
