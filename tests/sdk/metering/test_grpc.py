"""A model call by gRPC counts as it would over HTTP. A `Struct` stands for each of Google's messages."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.json_format import ParseDict
from google.protobuf.struct_pb2 import Struct

from evalfleet import Budget, Eval, record_usage

SERVICE = "google.ai.generativelanguage.v1beta.GenerativeService"
CODECS = Struct.SerializeToString, Struct.FromString
ASKED = ParseDict({"model": "models/gemini-x", "contents": [{"parts": [{"text": "hi"}]}]}, Struct())
PRICES = {"gemini-x": {"input": 1000, "output": 2000}}


def reply(output_tokens):
    usage = {"promptTokenCount": 100, "candidatesTokenCount": output_tokens}
    return ParseDict({"usageMetadata": usage}, Struct())


def generate(request, context):
    if "refuse" in request:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "no")
    return Struct() if "bare" in request else reply(20)


@pytest.fixture(scope="module")
def target():
    codecs = CODECS[::-1]
    methods = {
        "GenerateContent": grpc.unary_unary_rpc_method_handler(generate, *codecs),
        "CountTokens": grpc.unary_unary_rpc_method_handler(generate, *codecs),
        "StreamGenerateContent": grpc.unary_stream_rpc_method_handler(
            lambda *_: map(reply, (5, 10, 20)), *codecs
        ),
    }
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler(SERVICE, methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(0).wait()


def unary(channel, verb="GenerateContent"):
    return channel.unary_unary(f"/{SERVICE}/{verb}", *CODECS)


def stream(channel):
    return channel.unary_stream(f"/{SERVICE}/StreamGenerateContent", *CODECS)


async def on_the_loop(target, is_stream):
    async with grpc.aio.insecure_channel(target) as channel:
        return [each async for each in stream(channel)(ASKED)] if is_stream else await unary(channel)(ASKED)


def asking(**more):
    return ParseDict({"model": "models/gemini-x", **more}, Struct())


def test_each_way_to_call_counts_once(target):
    ways = {
        "plain": lambda channel: unary(channel)(ASKED),
        "with_call": lambda channel: unary(channel).with_call(request=ASKED),
        "future": lambda channel: unary(channel).future(ASKED).result(),
        "stream": lambda channel: list(stream(channel)(ASKED)),
        "async": lambda _: asyncio.run(on_the_loop(target, False)),
        "async stream": lambda _: asyncio.run(on_the_loop(target, True)),
        "reported too": lambda channel: (
            unary(channel)(ASKED),
            record_usage("gemini-x", input_tokens=100, output_tokens=20),
        ),
        "no usage": lambda channel: unary(channel)(asking(bare=True)),
        "refused": lambda channel: unary(channel)(asking(refuse=True)),
        "counting": lambda channel: unary(channel, "CountTokens")(ASKED),
        "too many": lambda channel: [unary(channel)(ASKED) for _ in range(5)],
    }

    def agent(way):
        with grpc.insecure_channel(target) as channel:
            ways[way](channel)

    cases = [{"id": way, "input": way} for way in ways]
    budget = Budget(max_llm_calls=2)
    report = Eval("rpcs", data=cases, task=agent, scores=[], prices=PRICES, budget=budget).run()
    fields = ("llm_calls", "input_tokens", "output_tokens", "cost_usd")
    used = {result["case_id"]: tuple(map(result["usage"].get, fields)) for result in report.results}
    assert used == dict.fromkeys(ways, (1, 100, 20, 0.14)) | {
        "no usage": (1, 0, 0, None),
        "refused": (1, 0, 0, 0),
        "counting": (0, 0, 0, None),
        "too many": (2, 200, 40, 0.28),
    }
