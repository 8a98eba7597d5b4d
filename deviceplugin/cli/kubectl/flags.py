"""The flags that go to kubectl as they are, and those that several of our commands share."""

import asyncio
import functools
import math
import re
import signal
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Any

import click

from deviceplugin.cli import options
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.kube import kubectl
from deviceplugin.kube.client import ClusterError

_Command = Callable[..., Coroutine[Any, Any, None]]
_Decorator = Callable[[Any], Any]

# kubectl's own flags, most of which are for logging in. `--help` shows only three.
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
    "username",
    "password",
    "cache-dir",
    "v",
    "vmodule",
)
_SWITCHES = (
    "insecure-skip-tls-verify",
    "disable-compression",
    "match-server-version",
    "warnings-as-errors",
)
_SPELLINGS = {name: [f"--{name}"] for name in (*_SHOWN_FLAGS, *_HIDDEN_FLAGS, *_SWITCHES)} | {
    "server": ["--server", "-s"],
    "v": ["--v", "-v"],
}

_DURATION_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?)(ms|s|m|h)")
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_MAX_SECONDS = 3600
_ALL_NAMESPACES = f"{__name__}.all_namespaces"
"""The key under which click's context notes `-A`."""

_PASSING_STATUSES = HTTPStatus.CONFLICT, HTTPStatus.GONE, HTTPStatus.TOO_MANY_REQUESTS
"""The refusals that may not come again, besides the server's own errors."""


def parse_node(text: str) -> str:
    """A node's name, also as `kubectl get nodes -o name` prints it."""
    return text.removeprefix("node/").removeprefix("nodes/")


def parse_seconds(typed: str | int) -> int:
    """A duration as kubectl takes it, such as `90s` or `1m30s`, or a bare number of seconds."""
    text = str(typed).strip()
    if text.isdigit():
        text += "s"
    parts = _DURATION_PART.findall(text)
    is_all_parts = bool(parts) and not _DURATION_PART.sub("", text)
    seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)
    if not is_all_parts or seconds > _MAX_SECONDS:
        raise ValueError(f"{text!r}: expected a duration of up to an hour, such as 30, 90s or 2m")
    return math.ceil(seconds)


def _note_all_namespaces(context: click.Context, _option: click.Parameter, is_on: bool) -> None:
    context.meta[_ALL_NAMESPACES] = is_on


def _unless_all(context: click.Context, _option: click.Parameter, name: str | None) -> str | None:
    """The namespace to keep to. As in kubectl, `-A` wins over `-n`."""
    return None if context.meta.get(_ALL_NAMESPACES) else name


node: _Decorator = click.option("--node", type=parse_node, metavar="NAME", help="Only this node.")
selector: _Decorator = click.option("-l", "--selector", help="Only the nodes with these labels.")
namespace: _Decorator = options.stacked(
    click.option("-n", "--namespace", callback=_unless_all, help="Only this namespace's."),
    click.option(
        "-A",
        "--all-namespaces",
        is_flag=True,
        is_eager=True,  # so that it is known by the time of -n
        expose_value=False,
        callback=_note_all_namespaces,
        help="Every namespace's, which is the default.",
    ),
)
timeout: _Decorator = click.option(
    "--timeout",
    "seconds",
    default=30,
    type=parse_seconds,
    metavar="DURATION",
    show_default=True,
    help="How long to wait for a node: seconds, or as in 2m.",
)
# `kubectl proxy` takes this flag too, but does not apply it to the requests that it passes on.
_request_timeout: _Decorator = click.option(
    "--request-timeout", default=0, type=parse_seconds, hidden=True
)


def is_for_kubectl(spelling: str) -> bool:
    """Whether that flag is one of those that go to kubectl as they are."""
    return any(spelling in spellings for spellings in _SPELLINGS.values())


def for_kubectl() -> list[str]:
    """The flags of this command line that go to kubectl. The list lives in click's context."""
    flags: list[str] = click.get_current_context().meta.setdefault(__name__, [])
    return flags


def with_api(command: _Command) -> Callable[..., None]:
    """Makes a click callback of an async function, and gives it kubectl's flags for logging in.

    The function gets a client for the API server as its first argument.
    """

    @functools.wraps(command)
    def run(request_timeout: int, **parameters: object) -> None:
        try:
            with kubectl.connected(for_kubectl(), request_timeout) as api:
                asyncio.run(command(api, **parameters))
        except ClusterError as error:
            remedy = _remedy_for_status(error.status)
            raise Refused(Reason(Cause.UNREADABLE, str(error), remedy)) from error

    for name in _SPELLINGS:
        add_option = _kubectl_option(name)
        add_option(run)
    _request_timeout(run)
    return run


def _remedy_for_status(status: int | None) -> str:
    """The remedy for a call that has failed with this status. None means that no answer came."""
    if status is None:
        return "check that `kubectl get nodes` works"
    if status == HTTPStatus.UNAUTHORIZED:
        return "log in again"
    if status == HTTPStatus.FORBIDDEN:
        return (
            "ask for the chart's ClusterRole that ends in -viewer, -operator, -assigner, "
            "-custodian or -eraser"
        )
    if status in _PASSING_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return "try again"
    return "correct what it objects to, since it would refuse the same command again"


def _kubectl_option(name: str) -> _Decorator:
    """An option whose value goes to `for_kubectl`, and not to the command."""
    is_switch = name in _SWITCHES
    return click.option(
        *_SPELLINGS[name],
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


def confirm(question: str) -> None:
    """Asks, and raises click's Abort unless the answer is yes."""
    # asyncio's handler puts a Ctrl-C off until the next `await`, so the question would stay open.
    of_asyncio = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        click.confirm(question, abort=True, err=True)
    finally:
        signal.signal(signal.SIGINT, of_asyncio)
