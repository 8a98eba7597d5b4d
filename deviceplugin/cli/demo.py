"""The `demo` command: a short tour of the real `serve`, on the simulated node of `sim/`."""

import click

from deviceplugin.cli import output
from deviceplugin.sim.host import DemoHost
from deviceplugin.sim.kubelet import DemoPlugin
from deviceplugin.sim.rig import DemoRig, until

_GPU_RESOURCE = "vfio.local/10de_2236"
"""The name that `serve` gives the two GPUs when it has no configuration."""
_FIRST_GPU = "0000:3b:00.0"
_SECOND_GPU = "0000:af:00.0"
_SECOND_GPU_PORT = "0000:ae:00.0"


@click.command()
def demo() -> None:
    """Run the real plugin on a simulated host. Needs no root.

    \b
    Example:
      vfio-device-plugin demo
    """
    output.paragraph(
        "This host is simulated, and so is kubelet. `serve` is the real one, over real sockets."
    )
    with DemoRig() as rig:
        _add_devices(rig.host)
        rig.kubelet.start()
        rig.serve()
        gpus = rig.plugin(_GPU_RESOURCE)

        _show_inventory(rig)
        _show_allocation(gpus)
        _show_hot_plug(rig.host, gpus)


def _add_devices(host: DemoHost) -> None:
    """Adds two usable GPUs, and a card whose audio function blocks its IOMMU group."""
    host.add(_FIRST_GPU, group=14, numa=0, under=["3a:00.0"])
    host.add(_SECOND_GPU, group=27, numa=1, under=[_SECOND_GPU_PORT])
    host.add("01:00.0", "10de:1392", group=1, numa=0, pci_class="030000")
    host.add("01:00.1", "10de:0fbc", group=1, numa=0, pci_class="040300", driver="snd_hda_intel")


def _show_inventory(rig: DemoRig) -> None:
    _heading("1. The inventory, with a group that no VM could open")
    click.echo(rig.run("list").stdout, nl=False)


def _show_allocation(gpus: DemoPlugin) -> None:
    _heading("2. One Allocate for two containers: each gets its own device alone")
    grants = gpus.allocate([_FIRST_GPU], [_SECOND_GPU])
    for number, grant in enumerate(grants, start=1):
        click.echo(f"container {number}")
        for name, value in sorted(grant.envs.items()):
            click.echo(f"  {name}={value}")
        click.echo("  nodes: " + " ".join(node.host_path for node in grant.devices))


def _show_hot_plug(host: DemoHost, gpus: DemoPlugin) -> None:
    _heading("3. A device leaves and returns, with no restart")
    host.remove(_SECOND_GPU)
    until(lambda: not gpus.health[_SECOND_GPU])
    _show_health("unplugged:", gpus)
    # A device that returns may be in a group with another number.
    host.add(_SECOND_GPU, group=31, numa=1, under=[_SECOND_GPU_PORT])
    until(lambda: gpus.health[_SECOND_GPU])
    _show_health("plugged in:", gpus)


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def _show_health(label: str, gpus: DemoPlugin) -> None:
    listed = ", ".join(
        f"{device_id} {'Healthy' if is_healthy else 'Unhealthy'}"
        for device_id, is_healthy in gpus.health.items()
    )
    click.echo(f"{label:12}kubelet is told {listed}")
