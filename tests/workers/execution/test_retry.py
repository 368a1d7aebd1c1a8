"""What `transient_retries` makes of the errors that the real model clients raise."""

import json

import pytest

from tests.sdk.metering.test_libraries import OFFLINE

CLIENTS = """
    import json, threading, time
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    import anthropic, boto3, botocore.config, litellm, openai, requests
    from google import genai

    from evalfleet_workers.execution.retry import wait_s

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if reply is None:
                return time.sleep(5)
            status, headers, body = reply
            text = json.dumps(body)
            if status == 200:
                headers, text = {"Content-Type": "text/event-stream"}, f"event: error\\ndata: {text}\\n\\n"
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "Content-Length": len(text), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url, chat = f"http://127.0.0.1:{server.server_port}", {"messages": [{"role": "user", "content": "hi"}]}

    def ask_openai(timeout):
        client = openai.OpenAI(base_url=url, api_key="x", max_retries=0, timeout=timeout)
        list(client.chat.completions.create(model="m", stream=True, **chat))

    def ask_anthropic(timeout):
        client = anthropic.Anthropic(base_url=url, api_key="x", max_retries=0)
        list(client.messages.create(model="m", max_tokens=1, stream=True, **chat))

    def ask_gemini(timeout):
        with genai.Client(api_key="x", vertexai=False, http_options={"base_url": url}) as client:
            client.models.generate_content(model="m", contents="hi")

    def ask_bedrock(timeout):
        config = botocore.config.Config(retries={"total_max_attempts": 1}, read_timeout=timeout)
        keys = {"aws_access_key_id": "x", "aws_secret_access_key": "x", "region_name": "us-east-1"}
        boto3.client("bedrock-runtime", endpoint_url=url, config=config, **keys).converse(modelId="m")

    def ask_requests(timeout):
        requests.post(url, json={}, timeout=timeout)

    def ask_litellm(timeout, model="openai/m"):
        litellm.completion(model=model, api_base=url, api_key="x", max_retries=0, timeout=timeout, **chat)

    def ask_litellm_anthropic(timeout):
        ask_litellm(timeout, "anthropic/claude-sonnet-4-5")

    waits = {}
    for name, reply in json.load(open("replies.json")).items():
        try:
            globals()["ask_" + name.split()[0]](0.2 if reply is None else 60)
        except Exception as error:
            waits[name] = wait_s(error, 0)
    json.dump(waits, open("waits.json", "w"))
"""
SOON = pytest.approx(0.375, abs=0.125)
IN_20_S = {"Retry-After": "20"}
REFUSED = {"error": {"message": "No."}}
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
KINDS = {
    "openai spent credit": ((429, {}, {"error": {"code": "insufficient_quota", "message": "Pay."}}), None),
    "openai milliseconds": ((429, {"retry-after-ms": "20000"}, {}), 20),
    "openai 408": ((408, {}, {}), SOON),
    "openai in a stream": ((200, {}, {"error": {"type": "server_error", "message": "No."}}), SOON),
    "anthropic 529": ((529, {}, OVERLOADED), SOON),
    "anthropic in a stream": ((200, {}, OVERLOADED), SOON),
    "gemini 429": ((429, {}, {"error": {"code": 429, "details": [{"retryDelay": "40s"}]}}), 40),
    "gemini 503": ((503, {}, {"error": {"code": 503, "status": "UNAVAILABLE"}}), SOON),
    "bedrock 429": ((429, {"x-amzn-errortype": "ThrottlingException", **IN_20_S}, {}), 20),
    "bedrock 408": ((408, {"x-amzn-errortype": "ModelTimeoutException"}, {}), SOON),
    "litellm 429": ((429, IN_20_S, REFUSED), 20),
    "litellm 401": ((401, {}, REFUSED), None),
    "litellm_anthropic 429": ((429, IN_20_S, REFUSED), 20),
    "litellm_anthropic 529": ((529, {}, OVERLOADED), SOON),
    **{f"{client} timeout": (None, SOON) for client in ("openai", "bedrock", "requests", "litellm")},
}


@pytest.mark.framework
def test_each_clients_errors_get_the_right_wait(project):
    project.write("clients.py", CLIENTS)
    project.write("replies.json", json.dumps({name: reply for name, (reply, _) in KINDS.items()}))
    project.python("clients.py", env=OFFLINE)
    waits = json.loads((project.root / "waits.json").read_text())
    assert waits == {name: wait_s for name, (_, wait_s) in KINDS.items()}
