"""`demo`."""

import click

from deviceplugin.cli import output
from deviceplugin.sim.rig import DemoRig, until

_GPUS = "vfio.local/10de_2236"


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
        host = rig.host
        first = host.add("3b:00.0", group=14, numa=0, under=["3a:00.0"])
        second = host.add("af:00.0", group=27, numa=1, under=["ae:00.0"])
        host.add("01:00.0", "10de:1392", group=1, numa=0, pci_class="030000")
        host.add(
            "01:00.1", "10de:0fbc", group=1, numa=0, pci_class="040300", driver="snd_hda_intel"
        )
        rig.kubelet.start()
        rig.serve()
        gpus = rig.plugin(_GPUS)

        _heading("1. The inventory, with a group that no VM could open")
        click.echo(rig.run("list").stdout, nl=False)

        _heading("2. One Allocate for two containers: each gets its own device alone")
        for number, grant in enumerate(gpus.allocate([first], [second]), 1):
            click.echo(f"container {number}")
            for name, value in sorted(grant.envs.items()):
                click.echo(f"  {name}={value}")
            click.echo("  nodes: " + " ".join(node.host_path for node in grant.devices))

        _heading("3. A device leaves and returns, with no restart")
        host.remove(second)
        until(lambda: not gpus.health[second])
        _told("unplugged", gpus.health)
        host.add(second, group=31, numa=1, under=["ae:00.0"])
        until(lambda: gpus.health[second])
        _told("plugged in", gpus.health)


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def _told(event: str, health: dict[str, bool]) -> None:
    listed = ", ".join(f"{i} {'Healthy' if ok else 'Unhealthy'}" for i, ok in health.items())
    click.echo(f"{event + ':':12}kubelet is told {listed}")
