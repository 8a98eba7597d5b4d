"""The flags that go to kubectl as they are, and those that several of our commands share."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any

import click

from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.kube import kubectl
from deviceplugin.kube.client import ClusterError

_Command = Callable[..., Coroutine[Any, Any, None]]
_Decorator = Callable[[Any], Any]
_SHOWN = "kubeconfig", "context", "as"
_OTHERS = (
    *("as-group", "as-uid", "cluster", "user", "server", "token", "tls-server-name"),
    *("certificate-authority", "client-certificate", "client-key", "request-timeout"),
)
_INSECURE = "insecure-skip-tls-verify"
_REMEDIES: dict[int | None, str] = {
    None: "check that `kubectl get nodes` works",
    401: "log in again",
    403: "ask for the chart's ClusterRole that ends in -viewer, -operator or -eraser",
}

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


def given() -> list[str]:
    flags: list[str] = click.get_current_context().meta.setdefault(__name__, [])
    return flags


def with_api(command: _Command) -> Callable[..., None]:
    def keep(context: click.Context, option: click.Parameter, values: Any) -> None:
        name = option.opts[0]
        given().extend([name] if values is True else (f"{name}={each}" for each in values or ()))

    @functools.wraps(command)
    def run(**rest: object) -> None:
        try:
            with kubectl.connected(given()) as api:
                asyncio.run(command(api, **rest))
        except ClusterError as error:
            remedy = _REMEDIES.get(error.status, "try again")
            raise Refused(Reason(Cause.UNREADABLE, str(error), remedy)) from error

    for name in (*_SHOWN, *_OTHERS, _INSECURE):
        click.option(
            f"--{name}",
            *["-s"] * (name == "server"),
            f"kubectl_{name.replace('-', '_')}",
            is_flag=name == _INSECURE,
            multiple=name != _INSECURE,
            callback=keep,
            expose_value=False,
            hidden=name not in _SHOWN,
            help="As for kubectl, like its other flags for logging in.",
        )(run)
    return run
