"""An API server for slices and claims that stages what a real one will not on demand."""

import itertools
import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

OURS = "vfio.local"


class ApiServer:
    def __init__(self, directory):
        self.slices, self.claims, self.writes = {}, {}, []
        self.namespaces = {}
        """The UIDs of those that have been made again."""
        self.away = self.refuses_status = False
        self.throttled, self.watch_ends_with, self.calls = 0, None, []
        self._version = 1
        self._names = itertools.count()
        self._changed = threading.Condition()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.api = self
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        self.kubeconfig = directory / "kubeconfig"
        described = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [
                {
                    "name": "test",
                    "cluster": {"server": f"http://127.0.0.1:{self._server.server_port}"},
                }
            ],
            "users": [{"name": "test", "user": {"token": "test"}}],
        }
        self.kubeconfig.write_text(json.dumps(described))

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self.wipe()

    def wipe(self):
        with self._changed:
            self.slices.clear()
            self._bump()

    @property
    def devices(self):
        with self._changed:
            return {
                d["name"]: d["attributes"]
                for s in self.slices.values()
                for d in s["spec"]["devices"]
            }

    def allocate(self, name, addresses, *pods, annotations=None, namespace="default", **result):
        results = [
            {
                "request": f"r{i}",
                "driver": OURS,
                "pool": "node-1",
                "device": "pci-" + a.replace(":", "-").replace(".", "-"),
                **result,
            }
            for i, a in enumerate(addresses)
        ]
        self.claims[name] = {
            "metadata": {
                "name": name,
                "namespace": namespace,
                "uid": f"uid-{name}",
                "annotations": annotations,
            },
            "status": {
                "allocation": {"devices": {"results": results}},
                "reservedFor": [
                    {"resource": "pods", "name": f"name-of-{pod}", "uid": pod} for pod in pods
                ],
            },
        }
        return self.claims[name]["status"]

    def _bump(self):
        self._version += 1
        self._changed.notify_all()

    def answer(self, method, parts, query, kind, body):
        with self._changed:
            if self.away:
                return 503, None
            if "nodes" in parts:
                return 200, {"metadata": {"name": parts[-1], "uid": "node-uid"}}
            if parts[-2] == "namespaces":
                return 200, {"metadata": {"uid": self.namespaces.get(parts[-1], "first-uid")}}
            if "resourceclaims" in parts and self.throttled:
                self.throttled -= 1
                return 429, None
            if "watch" in query and self.watch_ends_with is not None:
                return 200, self.watch_ends_with
            if "resourceclaims" in parts:
                return self._claim(
                    method, parts[parts.index("resourceclaims") + 1], query, kind, body
                )
            if "watch" in query:
                self._changed.wait_for(lambda: self._version > int(query["resourceVersion"][0]))
                return 200, {
                    "type": "DELETED",
                    "object": {"metadata": {"resourceVersion": str(self._version)}},
                }
            if method == "GET":
                return 200, {
                    "metadata": {"resourceVersion": str(self._version)},
                    "items": list(self.slices.values()),
                }
            return self._write_slice(method, parts[-1], body)

    def _write_slice(self, method, name, body):
        self.writes.append(method)
        self._bump()
        if method == "DELETE":
            return (200, {}) if self.slices.pop(name, None) else (404, None)
        if len(body["spec"]["devices"]) > 128:
            return 422, None
        if method == "POST":
            name = body["metadata"]["generateName"] + str(next(self._names))
        elif name not in self.slices:
            return 404, None
        body["metadata"] |= {"name": name, "resourceVersion": str(self._version)}
        self.slices[name] = body
        return 200, body

    def _claim(self, method, name, query, kind, body):
        if not (claim := self.claims.get(name)):
            return 404, None
        if method == "PATCH":
            if self.refuses_status:
                return 403, None
            # Only server-side apply keeps what other managers wrote.
            applied = kind == "application/apply-patch+yaml" and query["fieldManager"] == [OURS]
            kept = [
                e for e in claim["status"].get("devices", []) if applied and e["driver"] != OURS
            ]
            claim["status"]["devices"] = kept + body["status"].get("devices", [])
        return 200, claim


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        url = urlsplit(self.path)
        self.server.api.calls.append((time.monotonic(), self.path))
        sent = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        status, body = self.server.api.answer(
            self.command,
            url.path.split("/"),
            parse_qs(url.query),
            self.headers["Content-Type"],
            sent,
        )
        failure = {"kind": "Status", "code": status, "message": f"status {status}"}
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            if status == 429:
                self.send_header("Retry-After", "1")
            self.end_headers()
            if not isinstance(body, bytes):
                body = json.dumps(failure if body is None else body).encode()
            self.wfile.write(body + b"\n")

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_any

    def log_message(self, *_):
        pass
