"""A webhook receiver on a free loopback port."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "the-secret-part-of-the-url"


class Receiver:
    """Answers with `statuses` in turn, and then with `then`. None is never to answer. Use it in a `with` block."""

    def __init__(self, *statuses, then=200):
        self.then = then
        self.requests = []
        self._arrived = threading.Condition()
        self._closed = threading.Event()
        planned, receiver = iter(statuses), self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                content = self.rfile.read(int(self.headers["Content-Length"]))
                with receiver._arrived:
                    status = next(planned, receiver.then)
                    receiver.requests.append((self.headers, content))
                    receiver._arrived.notify_all()
                if status is None:
                    receiver._closed.wait()
                else:
                    self.send_response(status)
                    self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/{TOKEN}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def messages(self):
        return [json.loads(content) for _, content in self.requests]

    def wait_for(self, count):
        with self._arrived:
            assert self._arrived.wait_for(lambda: len(self.requests) >= count, 60), self.requests
