"""`prepare`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from deviceplugin.cli import binding, options, output
from deviceplugin.core import preparation
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.host import rebind
from deviceplugin.node.settings import Settings


@click.command()
@options.option("--dry-run", is_flag=True, help="Show what would change, and stop.")
@options.option(
    "--exit-zero", is_flag=True, help="Exit with 0 after a refusal too, as an init container must."
)
@options.host(snapshots=False)
def prepare(settings: Settings, dry_run: bool, exit_zero: bool) -> None:
    """Make the VFs and bindings that the `prepare` keys declare.

    It writes nothing when all is right, and goes on past a device that it must refuse.

    \b
    Example:
      vfio-device-plugin prepare --config /etc/vfio-device-plugin/config.yaml
    """
    if settings.config_file is None:
        raise click.UsageError("give --config: it is the `prepare` keys there that say what to do")
    refused: list[Reason] = []
    changed = False

    @contextmanager
    def carrying_on() -> Iterator[None]:
        try:
            yield
        except Refused as refusal:
            refused.extend(refusal.reasons)
            for reason in refusal.reasons:
                output.paragraph(reason, "Refused: ", err=True)

    binding.interruptible()
    paths, now = settings.paths, binding.situation(settings)
    if not dry_run and any(resource.prepare for resource in now.picture.config.resources):
        with carrying_on():
            rebind.load_driver(paths, "vfio-pci")

    unprobed: list[str] = []
    for parent, count in preparation.vf_counts(now.picture.config).items():
        with carrying_on():
            if change := preparation.plan_vfs(parent, count, now):
                output.paragraph(change)
                changed = True
                if not dry_run:
                    unprobed += rebind.set_vfs(paths, change)
                    now = binding.situation(settings)

    for addresses in preparation.groups_to_bind(now.picture):
        with carrying_on():
            if moves := preparation.plan_binding(addresses, now):
                binding.show(moves)
                changed = True
                if not dry_run:
                    rebind.apply(paths, moves)
    with carrying_on():
        rebind.probe_unbound(paths, unprobed)

    if not (changed or refused):
        click.echo("Nothing to do.")
    sys.exit(1 if refused and not exit_zero else 0)
