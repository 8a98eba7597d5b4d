"""The API server as kubectl reaches it. Only kubectl knows all that a kubeconfig can say."""

import os
import select
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from deviceplugin.kube.client import ApiClient, ClusterError, through

_LOGIN_SECONDS = 120


@contextmanager
def connected(flags: Sequence[str]) -> Iterator[ApiClient]:
    """Through `kubectl proxy`, on a socket that no other user can reach."""
    with tempfile.TemporaryDirectory(prefix="vfio-", dir="/tmp") as directory:  # a short path
        command = ["kubectl", "proxy", f"--unix-socket={directory}/api", *flags]
        try:
            proxy = subprocess.Popen(command, stdout=subprocess.PIPE, env=_environment())
        except OSError as error:
            raise ClusterError(f"cannot run kubectl ({error.strerror})") from error
        with proxy:
            try:
                assert proxy.stdout
                if not (
                    select.select([proxy.stdout], [], [], _LOGIN_SECONDS)[0]
                    and proxy.stdout.readline()
                ):
                    raise ClusterError("kubectl cannot use the kubeconfig")
                yield through(f"{directory}/api")
            finally:
                proxy.kill()


def namespace(flags: Sequence[str]) -> str:
    """That of the context in use."""
    command = [
        "kubectl",
        "config",
        "view",
        "--minify",
        "-ojsonpath={.contexts[0].context.namespace}",
    ]
    shown = subprocess.run([*command, *flags], capture_output=True, text=True)
    return shown.stdout.strip() or "default"


def _environment() -> dict[str, str]:
    return {**os.environ, "KUBERC": "off"}  # whose defaults for `proxy` could open a port
