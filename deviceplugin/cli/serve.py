"""`serve`."""

import asyncio
import re

import click
from msgspec.structs import replace

from deviceplugin import logs
from deviceplugin.cli import options
from deviceplugin.look.settings import Settings


def _listen_address(context: object, parameter: object, text: str | None) -> tuple[str, int] | None:
    if not text:
        return None
    found = re.fullmatch(r"\[?([-\w.:%]*?)\]?:([0-9]{1,5})", text.strip(), re.ASCII)
    if not found or int(found[2]) > 65535:
        raise click.BadParameter(f"{text!r}: expected HOST:PORT, such as 127.0.0.1:9400 or :9400")
    return found[1], int(found[2])


@click.command()
@options.host(snapshots=False)
@options.rescan_interval
@options.option(
    "--metrics-address",
    callback=_listen_address,
    metavar="HOST:PORT",
    help="Serve /metrics, /healthz and /readyz there.",
)
@options.option(
    "--cluster", is_flag=True, help="Publish this node's VFIONode, and follow its labels."
)
@options.option(
    "--kubeconfig",
    type=click.Path(exists=True, dir_okay=False),
    help="For DRA and --cluster, outside a pod.",
)
@options.log_format
def serve(settings: Settings, log_format: str, **more_settings: object) -> None:
    """Offer devices to kubelet until stopped.

    \b
    Example:
      vfio-device-plugin serve --config /etc/vfio-device-plugin/config.yaml
    """
    from deviceplugin import daemon

    logs.start(log_format)
    asyncio.run(daemon.serve(replace(settings, **more_settings)))
