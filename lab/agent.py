#!/usr/bin/python3
"""Runs in the guest and does what the tests ask, one JSON line each way, on the third port.

A request is `[serial, action, *arguments]`, where the action is `shell`, `read` or `api`. Its reply
is `[serial, status, text]`. After each boot, the agent first sends `["booted"]`. The other end is
`tests/lab/guest.py`.

The agent speaks HTTPS to the API server itself: kubectl takes seconds here, enough to hide a race.
"""

import glob
import http.client
import json
import ssl
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path


def shell(script: str, seconds: float) -> tuple[int, str]:
    """Runs a bash script. Returns its exit status, and both of its outputs together."""
    # A file and not a pipe, which a process left in the background would keep open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        command = ["timeout", str(seconds), "bash", "-ec", script]
        status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        output.seek(0)
        return status, output.read()


def read(pattern: str) -> tuple[int, str]:
    """Returns 0 and the text of all the files that match, or 1 and the error."""
    try:
        paths = sorted(glob.glob(pattern))
        return 0, "".join(Path(path).read_text(errors="replace") for path in paths)
    except OSError as error:
        return 1, str(error)


@cache
def connection() -> tuple[http.client.HTTPSConnection, str]:
    """The connection to the API server, and the token to use on it."""
    context = ssl.create_default_context(cafile="/etc/kubernetes/cert.pem")
    token = Path("/etc/kubernetes/tokens.csv").read_text().split(",")[0]
    return http.client.HTTPSConnection("127.0.0.1", 6443, timeout=60, context=context), token


def api(method: str, path: str, body: object, content_type: str) -> tuple[int, str]:
    """Returns the API server's HTTP status and body. The status is 503 if it does not answer."""
    payload = None if body is None else json.dumps(body)
    for _ in range(2):  # the server closes a connection that has been idle
        server, token = connection()
        try:
            headers = {"Authorization": f"Bearer {token}", "Content-Type": content_type}
            server.request(method, path, payload, headers)
            response = server.getresponse()
            return response.status, response.read().decode()
        except (OSError, http.client.HTTPException):
            connection.cache_clear()
    return 503, "{}"


def main() -> None:
    actions: dict[str, Callable[..., tuple[int, str]]] = {"shell": shell, "read": read, "api": api}
    with open(glob.glob("/dev/vport*p3")[0], "r+b", buffering=0) as port:
        # A virtio port can be opened only once, so the buffered reader shares the descriptor.
        lines = open(port.fileno(), "rb", closefd=False)  # noqa: SIM115
        port.write(b'["booted"]\n')
        while True:
            line = lines.readline()
            if not line:
                time.sleep(0.2)  # nobody is connected
                continue
            serial, action, *arguments = json.loads(line)
            status, text = actions[action](*arguments)
            unsent = json.dumps([serial, status, text]).encode() + b"\n"
            while unsent:  # an unbuffered write may take only a part
                written = port.write(unsent)
                unsent = unsent[written:]


if __name__ == "__main__":
    main()
