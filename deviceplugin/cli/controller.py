"""`controller`: the options of the process that assigns cards to what Pending pods ask for."""

import asyncio
import gc
import logging
import signal
from contextlib import ExitStack

import click

from deviceplugin import __version__, logs
from deviceplugin.cli import options
from deviceplugin.cli.serve import metrics_address
from deviceplugin.controller.loop import CardController
from deviceplugin.controller.meters import ControllerMeters
from deviceplugin.kube.client import in_cluster
from deviceplugin.metrics import http
from deviceplugin.tasks import first_of

log = logging.getLogger(__name__)


@click.command()
@options.option(
    "--kubeconfig",
    type=click.Path(exists=True, dir_okay=False),
    help="How to reach the API server from outside a pod.",
)
@metrics_address
@options.log_format
def controller(
    kubeconfig: str | None, metrics_address: tuple[str, int] | None, log_format: str
) -> None:
    """Assign idle cards to what Pending pods ask for, until stopped.

    It runs once for the whole cluster, and needs no configuration. The chart starts it when a
    resource has `onDemand`.

    \b
    Example:
      vfio-device-plugin controller --kubeconfig ~/.kube/config
    """
    logs.start(log_format)
    gc.enable()  # which `__main__` has turned off for the imports
    asyncio.run(_run(kubeconfig, metrics_address))


async def _run(kubeconfig: str | None, address: tuple[str, int] | None) -> None:
    stop = asyncio.Event()
    for signal_number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)

    async def stopped() -> None:
        await stop.wait()
        log.info("stopping; every card keeps its assignment")

    log.info("the controller of vfio-device-plugin %s is starting", __version__)
    meters = ControllerMeters()
    running = CardController(in_cluster(kubeconfig), meters)
    with ExitStack() as stack:
        if address:
            probes = running.why_not_alive, running.why_not_ready
            stack.enter_context(http.serving(address, meters.registry, *probes))
        await first_of(stopped(), running.run())
