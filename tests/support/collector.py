"""An OTLP receiver on a free loopback port."""

import gzip
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Collector:
    """Keeps what a process with the variables in `env` forwards. Use it in a `with` block."""

    def __init__(self):
        self.requests, self.services, self.spans = [], set(), []
        self.scopes = {}
        """The name and the version of each span's scope, by the span's name."""
        heard = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = gzip.decompress(self.rfile.read(int(self.headers["Content-Length"])))
                heard.requests.append((self.path, self.headers["x-team"]))
                for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                    heard.services |= {a.value.string_value for a in group.resource.attributes}
                    for of in group.scope_spans:
                        heard.spans += of.spans
                        heard.scopes |= {span.name: (of.scope.name, of.scope.version) for span in of.spans}
                self.send_response(200)
                self.end_headers()

        self._server = HTTPServer(("127.0.0.1", 0), Handler)
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}",
            "OTEL_EXPORTER_OTLP_HEADERS": "x-team=evals",
            "OTEL_EXPORTER_OTLP_TRACES_COMPRESSION": "gzip",
            "OTEL_SERVICE_NAME": "nightly",
        }

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def roots(self):
        return [span for span in self.spans if span.name == "eval.case"]
