"""`serve`."""

import asyncio
import json
import logging
import re
import time

import click
from msgspec.structs import replace

from deviceplugin.cli import options
from deviceplugin.core.names import printable
from deviceplugin.node.settings import Settings


def _listen_address(context: object, parameter: object, text: str | None) -> tuple[str, int] | None:
    if not text:
        return None
    found = re.fullmatch(r"\[?([-\w.:%]*?)\]?:([0-9]{1,5})", text.strip(), re.ASCII)
    if not found or int(found[2]) > 65535:
        raise click.BadParameter(f"{text!r}: expected HOST:PORT, such as 127.0.0.1:9400 or :9400")
    return found[1], int(found[2])


def _seconds(context: object, parameter: object, value: float) -> float:
    if not 0 < value <= 86400:  # also refuses NaN, which a range type lets through
        raise click.BadParameter(f"{value}: expected more than 0, and at most 86400")
    return value


@click.command()
@options.host(snapshots=False)
@options.option(
    "--rescan-interval",
    default=30.0,
    callback=_seconds,
    metavar="SECONDS",
    help="The safety net behind events.",
)
@options.option(
    "--metrics-address",
    callback=_listen_address,
    metavar="HOST:PORT",
    help="Serve /metrics, /healthz and /readyz there.",
)
@options.option(
    "--kubeconfig", type=click.Path(exists=True, dir_okay=False), help="For DRA, outside a pod."
)
@options.option(
    "--log-format",
    type=click.Choice(["text", "json"], case_sensitive=False),
    default="text",
    help="One line for each change, either way.",
)
def serve(settings: Settings, log_format: str, **more_settings: object) -> None:
    """Offer devices to kubelet until stopped.

    \b
    Example:
      vfio-device-plugin serve --config /etc/vfio-device-plugin/config.yaml
    """
    from deviceplugin import daemon

    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine(as_json=log_format == "json"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("deviceplugin").setLevel(logging.INFO)
    asyncio.run(daemon.serve(replace(settings, **more_settings)))


class _OneLine(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        stamp, message = f"{moment}.{int(record.msecs):03}Z", super().format(record)
        if not self._as_json:
            return f"{stamp} {record.levelname} {printable(message)}"
        about = {key: vars(record)[key] for key in ("resource", "device") if key in vars(record)}
        return json.dumps(
            {"time": stamp, "level": record.levelname.lower(), "message": message, **about}
        )
