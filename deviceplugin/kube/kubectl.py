"""The API server as kubectl reaches it. Only kubectl knows all that a kubeconfig can say."""

import os
import select
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from deviceplugin.kube.client import ApiClient, ClusterError, through_proxy

_LOGIN_SECONDS = 120


@contextmanager
def connected(flags: Sequence[str], call_seconds: float = 0) -> Iterator[ApiClient]:
    """Runs `kubectl proxy` with these flags, and gives a client that goes through it.

    The proxy acts with the user's rights, so it listens on a socket that no other user can reach.
    """
    # A socket's path has to be short, which one under $TMPDIR may not be.
    with tempfile.TemporaryDirectory(prefix="vfio-", dir="/tmp") as directory:
        socket = f"{directory}/api"
        with _start_proxy(socket, flags) as proxy:
            try:
                if not _wait_until_listening(proxy):
                    raise ClusterError("kubectl cannot use the kubeconfig")
                yield through_proxy(socket, call_seconds)
            finally:
                proxy.kill()


def _start_proxy(socket: str, flags: Sequence[str]) -> subprocess.Popen[bytes]:
    # Unlike kubectl's other commands, the proxy drops a path in the server's URL unless it is told
    # not to. Rancher tells its clusters apart by such a path.
    command = ["kubectl", "proxy", f"--unix-socket={socket}", "--append-server-path", *flags]
    environment = {**os.environ, "KUBERC": "off"}  # a kuberc's defaults could make it open a port
    try:
        return subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)
    except OSError as error:
        raise ClusterError(f"cannot run kubectl ({error.strerror})") from error


def _wait_until_listening(proxy: subprocess.Popen[bytes]) -> bool:
    """Waits for the line that the proxy prints once it listens. False if none comes."""
    assert proxy.stdout
    readable, _, _ = select.select([proxy.stdout], [], [], _LOGIN_SECONDS)
    return bool(readable and proxy.stdout.readline())


def namespace(flags: Sequence[str]) -> str:
    """The namespace of the context that kubectl uses with these flags."""
    only_namespace = "-ojsonpath={.contexts[0].context.namespace}"
    command = ["kubectl", "config", "view", "--minify", only_namespace, *flags]
    shown = subprocess.run(command, capture_output=True, text=True)
    return shown.stdout.strip() or "default"


def contexts(flags: Sequence[str]) -> list[str]:
    """The names of the contexts in the kubeconfig that kubectl uses with these flags."""
    command = ["kubectl", "config", "get-contexts", "--output=name", *flags]
    return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
