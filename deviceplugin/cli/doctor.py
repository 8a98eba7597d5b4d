"""`doctor`."""

import sys

import click
import msgspec

from deviceplugin.cli import options, output
from deviceplugin.doctor import diagnosis
from deviceplugin.doctor.findings import Severity
from deviceplugin.kubevirt import checks, reader
from deviceplugin.look.settings import Settings


@click.command()
@options.host(snapshots=True)
@options.option(
    "--kubevirt",
    "kubevirt_file",
    type=click.Path(allow_dash=True),
    metavar="FILE",
    help="Also check this KubeVirt or HyperConverged resource.",
)
@options.output()
def doctor(settings: Settings, kubevirt_file: str | None, output_format: str) -> None:
    """Check the chain from the IOMMU to KubeVirt, and say what mends it.

    Exits with 1 on a fault, and with 0 on warnings alone.

    \b
    Example:
      kubectl get kubevirt -A -o yaml > permits.yaml
      vfio-device-plugin doctor --kubevirt permits.yaml
    """
    cluster = reader.read(kubevirt_file) if kubevirt_file else None
    seen = options.look(settings, as_served=True)
    everywhere = settings.declared_resources() if cluster and not seen.broken_config else ()
    findings = diagnosis.examine(
        seen, checks.examine(seen.state, everywhere, cluster) if cluster else ()
    )
    faults = sum(finding.severity is Severity.FAULT for finding in findings)
    pods = seen.scan.pods

    if output_format == "json":
        output.as_json(
            {"findings": msgspec.to_builtins(findings), "podCgroups": msgspec.to_builtins(pods)}
        )
    else:
        for finding in findings:
            output.finding(finding.severity, finding.problem, finding.remedy)
        if pods.listed:
            click.echo(f"Kubelet's pods: {pods.listed}. Pods that the guard sees: {pods.seen}.")
        offered = list(seen.state.offered())
        healthy = sum(each.reason is None for each in offered)
        click.echo(
            f"Faults: {faults}. Warnings: {len(findings) - faults}. "
            f"Healthy devices: {healthy} of {len(offered) + len(seen.scan.vanished)}."
        )
    sys.exit(1 if faults else 0)
