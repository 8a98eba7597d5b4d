"""`serve`: the options of the plugin itself. `daemon.py` takes over from here."""

import asyncio
import re
from collections.abc import Callable
from typing import Any

import click
from msgspec.structs import replace

from deviceplugin import logs
from deviceplugin.cli import options
from deviceplugin.look.settings import Settings

# The host may be empty, and an IPv6 address may be in brackets and have a %zone.
_HOST_AND_PORT = re.compile(r"\[?(?P<host>[-\w.:%]*?)\]?:(?P<port>[0-9]{1,5})", re.ASCII)
_MAX_PORT = 65535


def _listen_address(context: object, parameter: object, text: str | None) -> tuple[str, int] | None:
    """Parses `--metrics-address` into a host and a port. None turns the server off."""
    if not text:
        return None
    found = _HOST_AND_PORT.fullmatch(text.strip())
    if not found or int(found["port"]) > _MAX_PORT:
        raise click.BadParameter(f"{text!r}: expected HOST:PORT, such as 127.0.0.1:9400 or :9400")
    return found["host"], int(found["port"])


metrics_address: Callable[[Any], Any] = options.option(
    "--metrics-address",
    callback=_listen_address,
    metavar="HOST:PORT",
    help="Serve /metrics, /healthz and /readyz there.",
)


@click.command()
@options.host(snapshots=False, like_serve=False)
@options.rescan_interval
@metrics_address
@options.option(
    "--cluster", is_flag=True, help="Publish this node's VFIONode, and follow its labels."
)
@options.option(
    "--kubeconfig",
    type=click.Path(exists=True, dir_okay=False),
    help="For DRA and --cluster, outside a pod.",
)
@options.log_format
def serve(
    settings: Settings,
    rescan_interval: float,
    metrics_address: tuple[str, int] | None,
    cluster: bool,
    kubeconfig: str | None,
    log_format: str,
) -> None:
    """Offer devices to kubelet until stopped.

    \b
    Example:
      vfio-device-plugin serve --config /etc/vfio-device-plugin/config.yaml
    """
    from deviceplugin import daemon

    logs.start(log_format)
    settings = replace(
        settings,
        rescan_interval=rescan_interval,
        metrics_address=metrics_address,
        cluster=cluster,
        kubeconfig=kubeconfig,
    )
    asyncio.run(daemon.serve(settings))
