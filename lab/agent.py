#!/usr/bin/python3
"""Runs in the guest and does what the tests ask, one JSON line each way, on the third port.

It speaks HTTPS to the API server itself: kubectl takes seconds here, enough to hide a race.
"""

import glob
import http.client
import json
import ssl
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path


def shell(script: str, seconds: float) -> tuple[int, str]:
    # A file and not a pipe, which a process left in the background would keep open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        command = ["timeout", str(seconds), "bash", "-ec", script]
        status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        output.seek(0)
        return status, output.read()


def read(pattern: str) -> tuple[int, str]:
    try:
        return 0, "".join(Path(p).read_text(errors="replace") for p in sorted(glob.glob(pattern)))
    except OSError as error:
        return 1, str(error)


@cache
def connection() -> tuple[http.client.HTTPSConnection, str]:
    context = ssl.create_default_context(cafile="/etc/kubernetes/cert.pem")
    token = Path("/etc/kubernetes/tokens.csv").read_text().split(",")[0]
    return http.client.HTTPSConnection("127.0.0.1", 6443, timeout=60, context=context), token


def api(method: str, path: str, body: object, kind: str) -> tuple[int, str]:
    for _ in range(2):  # the server closes a connection that has been idle
        server, token = connection()
        try:
            headers = {"Authorization": f"Bearer {token}", "Content-Type": kind}
            server.request(method, path, None if body is None else json.dumps(body), headers)
            response = server.getresponse()
            return response.status, response.read().decode()
        except (OSError, http.client.HTTPException):
            connection.cache_clear()
    return 503, "{}"


def main() -> None:
    actions = {action.__name__: action for action in (shell, read, api)}
    with open(glob.glob("/dev/vport*p3")[0], "r+b", buffering=0) as port:
        lines = open(port.fileno(), "rb", closefd=False)  # noqa: SIM115
        port.write(b'["booted"]\n')
        while True:
            if not (line := lines.readline()):
                time.sleep(0.2)  # nobody is connected
                continue
            serial, name, *arguments = json.loads(line)
            reply = json.dumps([serial, *actions[name](*arguments)]).encode() + b"\n"
            while reply:
                reply = reply[port.write(reply) :]


if __name__ == "__main__":
    main()
