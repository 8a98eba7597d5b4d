"""The flags that go to kubectl as they are, and those that several of our commands share."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Any

import click

from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.kube import kubectl
from deviceplugin.kube.client import ClusterError

_Command = Callable[..., Coroutine[Any, Any, None]]
_Decorator = Callable[[Any], Any]

# kubectl's flags for logging in. All but the last take a value, and `--help` shows only three.
_SHOWN_FLAGS = "kubeconfig", "context", "as"
_HIDDEN_FLAGS = (
    "as-group",
    "as-uid",
    "cluster",
    "user",
    "server",
    "token",
    "tls-server-name",
    "certificate-authority",
    "client-certificate",
    "client-key",
    "request-timeout",
)
_INSECURE_SWITCH = "insecure-skip-tls-verify"

_REMEDIES: dict[int | None, str] = {
    None: "check that `kubectl get nodes` works",
    HTTPStatus.UNAUTHORIZED: "log in again",
    HTTPStatus.FORBIDDEN: (
        "ask for the chart's ClusterRole that ends in -viewer, -operator or -eraser"
    ),
}
"""The remedy for a failed call, by its status. None stands for a server that did not answer."""

node: _Decorator = click.option("--node", help="Only this node.")
selector: _Decorator = click.option("-l", "--selector", help="Only the nodes with these labels.")
namespace: _Decorator = click.option("-n", "--namespace", help="Only this namespace's.")
timeout: _Decorator = click.option(
    "--timeout",
    "seconds",
    default=30,
    type=click.IntRange(0, 3600),
    show_default=True,
    help="Seconds to wait for a node.",
)


def for_kubectl() -> list[str]:
    """The flags of this command line that go to kubectl. The list lives in click's context."""
    flags: list[str] = click.get_current_context().meta.setdefault(__name__, [])
    return flags


def with_api(command: _Command) -> Callable[..., None]:
    """Makes a click callback of an async function, and gives it kubectl's flags for logging in.

    The function gets a client for the API server as its first argument.
    """

    @functools.wraps(command)
    def run(**parameters: object) -> None:
        try:
            with kubectl.connected(for_kubectl()) as api:
                asyncio.run(command(api, **parameters))
        except ClusterError as error:
            remedy = _REMEDIES.get(error.status, "try again")
            raise Refused(Reason(Cause.UNREADABLE, str(error), remedy)) from error

    for name in (*_SHOWN_FLAGS, *_HIDDEN_FLAGS, _INSECURE_SWITCH):
        add_option = _kubectl_option(name)
        add_option(run)
    return run


def _kubectl_option(name: str) -> _Decorator:
    """An option whose value goes to `for_kubectl`, and not to the command."""
    spellings = ["--server", "-s"] if name == "server" else [f"--{name}"]
    is_switch = name == _INSECURE_SWITCH
    return click.option(
        *spellings,
        f"kubectl_{name.replace('-', '_')}",
        is_flag=is_switch,
        multiple=not is_switch,
        callback=_keep_for_kubectl,
        expose_value=False,
        hidden=name not in _SHOWN_FLAGS,
        help="As for kubectl, like its other flags for logging in.",
    )


def _keep_for_kubectl(_context: click.Context, option: click.Parameter, values: Any) -> None:
    flag = option.opts[0]
    if values is True:  # a switch that is on
        for_kubectl().append(flag)
    elif values:
        for_kubectl().extend(f"{flag}={value}" for value in values)
