"""`doctor`'s checks of the node as a whole."""

from collections.abc import Callable, Iterator

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.reasons import run
from deviceplugin.core.selection.resources import Api, Guard
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.doctor import remedies
from deviceplugin.doctor.findings import Finding, Severity, quote, some

FAULT, WARNING = Severity.FAULT, Severity.WARNING


def _iommu(host: HostFacts) -> Iterator[Finding]:
    if not host.state.inventory.groups:
        yield quote(FAULT, remedies.why_empty(host))


def _interrupt_remapping(host: HostFacts) -> Iterator[Finding]:
    inventory = host.state.inventory
    # A mediated device raises no interrupt of its own, and no-IOMMU mode asks for no remapping.
    groups = (inventory.group_of(d) for d in inventory.devices.values() if not d.mdev)
    if host.platform.remaps_interrupts is False and any(g and not g.no_iommu for g in groups):
        reason = devicereasons.no_interrupt_remapping(
            allowed=host.platform.allows_unsafe_interrupts
        )
        severity = WARNING if host.platform.allows_unsafe_interrupts else FAULT
        yield Finding(severity, "interrupt-remapping", reason.problem, reason.remedy)


def _module(host: HostFacts) -> Iterator[Finding]:
    devices = host.state.inventory.devices.values()
    if not (host.platform.vfio_pci_loaded or any(device.vfio for device in devices)):
        remedy = (
            "run `modprobe vfio-pci`, and for later boots "
            "`echo vfio-pci > /etc/modules-load.d/vfio-pci.conf`"
        )
        yield Finding(FAULT, "module", "the driver vfio-pci is not loaded", remedy)


def _iommu_backend(host: HostFacts) -> Iterator[Finding]:
    groups = host.state.inventory.groups.values()
    if host.platform.has_iommu_backend is False and not all(group.no_iommu for group in groups):
        problem = "neither vfio_iommu_type1 nor iommufd is loaded, so no VM can open a device"
        remedy = "run `modprobe vfio_iommu_type1`, and load it at boot as you do vfio-pci"
        yield Finding(FAULT, "module", problem, remedy)


def _cdi(host: HostFacts) -> Iterator[Finding]:
    resources = (pool.resource for pool in host.state.pools.values())
    names = some([each.name for each in resources if each.cdi or each.api is Api.DRA])
    remedy = "set `enable_cdi = true` in containerd's config.toml, and restart it"
    if names and host.platform.containerd_cdi == "false":
        problem = (
            f"containerd has CDI off, so the containers of {names} start without their devices"
        )
        yield Finding(FAULT, "cdi", problem, remedy)
    elif names and host.platform.containerd_cdi == "unset":
        problem = f"{names} needs CDI, which containerd has on by itself only from 2.0"
        yield Finding(WARNING, "cdi", problem, remedy)


def _kubelet(host: HostFacts) -> Iterator[Finding]:
    scan = host.scan
    if not scan.has_kubelet:
        problem = f"kubelet's socket {scan.kubelet_socket} is missing"
        remedy = "run `systemctl start kubelet`, or say where it is with --kubelet-dir"
        yield Finding(FAULT, "kubelet", problem, remedy)
    elif scan.granted is None:
        problem = "neither kubelet's checkpoint nor its PodResources can be read"
        yield Finding(WARNING, "kubelet", problem, scan.kubelet_remedy)


def _serve(host: HostFacts) -> Iterator[Finding]:
    """Before the install it is only the next step."""
    scan = host.scan
    if scan.serving is False and scan.has_served:
        problem = "`serve` is not running, so no pod can start with a device"
        remedy = "see why with `kubectl logs --previous` on this node's pod of the plugin"
        yield Finding(FAULT, "serve", problem, remedy)
    elif scan.serving is False and scan.has_kubelet and any(host.state.offered()):
        problem = "`serve` has not run on this node, so kubelet is offered no device yet"
        remedy = "install the chart; or, if `serve` has another --state-dir, give that here too"
        yield Finding(WARNING, "serve", problem, remedy)


def _vanished(host: HostFacts) -> Iterator[Finding]:
    for device_id in host.scan.vanished:
        yield quote(FAULT, devicereasons.gone(device_id), device_id)


def _expected(host: HostFacts) -> Iterator[Finding]:
    for name, pool in host.state.pools.items():
        if missing := host.state.shortfall(pool):
            expected = pool.resource.expect or 0
            problem = (
                f"{name} has only {expected - missing} of the {expected} devices expected here"
            )
            remedy = f"{run('list --all')}; for a card that is not listed, see `dmesg`"
            yield Finding(FAULT, "expect", problem, remedy)


def _labels(host: HostFacts) -> Iterator[Finding]:
    if undecided := dict.fromkeys(resource.name for resource in host.state.config.undecided):
        problem = f"this node's labels are not known, so {', '.join(undecided)} cannot be served"
        remedy = "set `cluster.enabled: true` in the chart, or give --node-label"
        yield Finding(FAULT, "labels", problem, remedy)


def _extended_resources(host: HostFacts) -> Iterator[Finding]:
    for name in host.state.usage.not_extended:
        yield Finding(
            FAULT,
            "extended-resource",
            f"the DeviceClass of {name} has no extendedResourceName, so a pod that asks for it "
            "in `limits` stays Pending; the API server drops that field while its feature is off",
            "turn on the feature gate DRAExtendedResource, which is on by itself from Kubernetes "
            "1.36, and upgrade the chart again",
        )


def _gate(host: HostFacts) -> Iterator[Finding]:
    for wait in host.state.usage.waits:
        if wait.refused:
            problem = f"pod {wait.name or wait.pod} cannot start: {wait.problem}"
            yield Finding(FAULT, "gate", problem, wait.remedy, wait.devices[0])


def _prepare(host: HostFacts) -> Iterator[Finding]:
    for each in host.state.usage.pending:
        problem = f"`prepare` {'waits' if each.waiting else 'cannot go on'}: {each.problem}"
        yield Finding(
            FAULT if each.failed else WARNING, "prepare", problem, each.remedy, each.subject or None
        )


def _same_name_as_kubevirt(host: HostFacts) -> Iterator[Finding]:
    for name in host.scan.shared_with_kubevirt:
        problem = f"KubeVirt's own plugin serves {name} too, and kubelet cannot tell the two apart"
        remedy = "apply the patch of the command `kubevirt`, which stops that plugin"
        yield Finding(FAULT, "other-plugin", problem, remedy)


def _unseen(host: HostFacts) -> Iterator[Finding]:
    return (quote(WARNING, reason) for reason in host.scan.unseen)


def _config(host: HostFacts) -> Iterator[Finding]:
    if broken := host.broken_config:
        yield Finding(FAULT, "config", broken.problem, broken.remedy)


def _cgroups(host: HostFacts) -> Iterator[Finding]:
    guards, pods = host.state.config.guards - {Guard.OFF}, host.scan.pods
    if guards and (pods.missing or (pods.listed and not pods.seen)):
        by_processes = guards == {Guard.FULL}
        who = f"pod {pods.missing[0]}" if pods.missing else "any pod"
        blind = holderreasons.no_cgroup(who, by_processes=by_processes)
        yield Finding(WARNING if by_processes else FAULT, "cgroups", blind.problem, blind.remedy)


FOR_VFIO = "no-iommu", "interrupt-remapping", "module"
CHECKS: tuple[Callable[[HostFacts], Iterator[Finding]], ...] = (
    _iommu,
    _interrupt_remapping,
    _module,
    _iommu_backend,
    _cdi,
    _kubelet,
    _serve,
    _vanished,
    _expected,
    _labels,
    _extended_resources,
    _gate,
    _prepare,
    _same_name_as_kubevirt,
    _unseen,
    _config,
    _cgroups,
)
