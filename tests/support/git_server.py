"""A git repository behind HTTP on loopback, which takes pushes from anyone."""

import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class GitServer(ThreadingHTTPServer):
    """Use it in a `with` block. Its one commit has a README."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Backend)
        self.url = f"http://127.0.0.1:{self.server_port}/.git"
        self.folder = folder
        folder.mkdir()
        (folder / "README").write_text("hello")
        self.git("init")
        self.git("add", ".")
        self.git("-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "first")
        self.git("config", "http.receivepack", "true")
        self.git("config", "receive.denyCurrentBranch", "ignore")
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def head(self):
        return self.git("rev-parse", "HEAD")

    def git(self, *args, body=b"", **variables):
        env = {"PATH": os.environ["PATH"], **variables}
        return subprocess.run(
            ["git", *args], cwd=self.folder, env=env, input=body, capture_output=True
        ).stdout


class _Backend(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path, _, query = self.path.partition("?")
        answer = self.server.git(
            "http-backend",
            body=self.rfile.read(int(self.headers.get("Content-Length", 0))),
            GIT_PROJECT_ROOT=str(self.server.folder),
            GIT_HTTP_EXPORT_ALL="1",
            PATH_INFO=path,
            QUERY_STRING=query,
            REQUEST_METHOD=self.command,
            CONTENT_TYPE=self.headers.get("Content-Type", ""),
        )
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + answer)

    do_POST = do_GET
