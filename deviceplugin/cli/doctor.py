"""`doctor`: prints what the checks in `deviceplugin.doctor` find on this node."""

import sys
from collections.abc import Sequence

import click
import msgspec

from deviceplugin.cli import options, output
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.doctor import diagnosis
from deviceplugin.doctor.findings import Finding, Severity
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
    """Check all from the IOMMU to KubeVirt, and say what to mend.

    Exits with 1 on a fault, and with 0 on warnings alone.

    \b
    Example:
      kubectl get kubevirt -A -o yaml > permits.yaml
      vfio-device-plugin doctor --kubevirt permits.yaml
    """
    kubevirt = reader.read(kubevirt_file) if kubevirt_file else None
    host = options.read_host(settings)
    kubevirt_findings: list[Finding] = []
    if kubevirt:
        # A broken file is a finding of its own, and reading it again would only raise.
        declared = () if host.broken_config else settings.declared_resources()
        kubevirt_findings += checks.examine(host.state, declared, kubevirt)
    findings = diagnosis.examine(host, kubevirt_findings)
    fault_count = sum(finding.severity is Severity.FAULT for finding in findings)

    if output_format == "json":
        output.as_json(msgspec.to_builtins({"findings": findings, "podCgroups": host.scan.pods}))
    else:
        _print_report(host, findings, fault_count)
    sys.exit(1 if fault_count else 0)


def _print_report(host: HostFacts, findings: Sequence[Finding], fault_count: int) -> None:
    for finding in findings:
        output.finding(finding.severity, finding.problem, finding.remedy)
    pods = host.scan.pods
    if pods.listed:
        click.echo(f"Kubelet's pods: {pods.listed}. Pods that the guard sees: {pods.seen}.")
    offered = list(host.state.offered())
    healthy = sum(status.reason is None for status in offered)
    click.echo(
        f"Faults: {fault_count}. Warnings: {len(findings) - fault_count}. "
        f"Healthy devices: {healthy} of {len(offered) + len(host.scan.vanished)}."
    )
