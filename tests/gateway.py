"""A gateway on loopback that has the API server under a path of its own, as Rancher's has."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

_PATH = "/k8s/clusters/c-m-7x2"
_PASSED_ON = "Accept", "Authorization", "Content-Type"


class Gateway(ThreadingHTTPServer):
    def __init__(self, plane):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.plane = plane
        self.url = f"http://127.0.0.1:{self.server_address[1]}{_PATH}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def _pass_on(self):
        if not self.path.startswith(f"{_PATH}/api"):
            self.send_error(404)
            return
        request = {
            "method": self.command,
            "url": self.path.removeprefix(_PATH),
            "headers": {name: self.headers[name] for name in _PASSED_ON if name in self.headers},
            "content": self.rfile.read(int(self.headers.get("Content-Length", 0))),
        }
        with (
            suppress(OSError, httpx2.HTTPError),
            self.server.plane.http.stream(**request) as answer,
        ):
            self.send_response(answer.status_code)
            self.send_header("Content-Type", answer.headers["Content-Type"])
            self.end_headers()
            for chunk in answer.iter_bytes():
                self.wfile.write(chunk)

    do_GET = do_POST = do_PATCH = _pass_on

    def log_message(self, *_):
        pass
