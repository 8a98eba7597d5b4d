"""`doctor`'s checks of the node as a whole. Each is a function in `CHECKS`, at the file's end."""

from collections.abc import Callable, Iterator

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.names import device_class
from deviceplugin.core.reasons import run
from deviceplugin.core.selection.resources import Api, Guard
from deviceplugin.core.state import strangers
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.doctor import remedies
from deviceplugin.doctor.findings import FAULT, WARNING, Finding, quote, short_list
from deviceplugin.plans.driverphases import binds_devices

ONLY_FOR_VFIO = "no-iommu", "interrupt-remapping", "module"
"""The codes of the findings that do not matter to a node that serves only USB devices."""


def examine(host: HostFacts) -> Iterator[Finding]:
    """The findings of every check in this module."""
    for check in CHECKS:
        yield from check(host)


def _no_iommu(host: HostFacts) -> Iterator[Finding]:
    if not host.state.inventory.groups:
        yield quote(FAULT, remedies.why_no_groups(host))


def _no_interrupt_remapping(host: HostFacts) -> Iterator[Finding]:
    if host.platform.remaps_interrupts is not False:
        return  # None means that there is no telling
    inventory = host.state.inventory
    # A mediated device raises no interrupt of its own, and no-IOMMU mode asks for no remapping.
    functions = (device for device in inventory.devices.values() if not device.mdev)
    groups = (inventory.group_of(device) for device in functions)
    if any(group and not group.no_iommu for group in groups):
        is_allowed = host.platform.allows_unsafe_interrupts
        reason = devicereasons.no_interrupt_remapping(allowed=is_allowed)
        severity = WARNING if is_allowed else FAULT
        yield Finding(severity, "interrupt-remapping", reason.problem, reason.remedy)


def _no_vfio_driver(host: HostFacts) -> Iterator[Finding]:
    devices = host.state.inventory.devices.values()
    if host.platform.vfio_pci_loaded or any(device.vfio for device in devices):
        return
    remedy = (
        "run `modprobe vfio-pci`, and for later boots "
        "`echo vfio-pci > /etc/modules-load.d/vfio-pci.conf`"
    )
    if not any(map(binds_devices, host.state.config.resources)):
        remedy = (
            "give a resource `prepare: true`, with `prepare.watch: true` in the chart, which "
            f"loads it; or {remedy}"
        )
    yield Finding(FAULT, "module", "the driver vfio-pci is not loaded", remedy)


def _no_iommu_backend(host: HostFacts) -> Iterator[Finding]:
    groups = host.state.inventory.groups.values()
    if host.platform.has_iommu_backend is False and not all(group.no_iommu for group in groups):
        problem = "neither vfio_iommu_type1 nor iommufd is loaded, so no VM can open a device"
        remedy = "run `modprobe vfio_iommu_type1`, and load it at boot as you do vfio-pci"
        yield Finding(FAULT, "module", problem, remedy)


def _cdi_off(host: HostFacts) -> Iterator[Finding]:
    """A resource needs CDI, and containerd has that off, or may have."""
    resources = (pool.resource for pool in host.state.pools.values())
    names = short_list(
        [resource.name for resource in resources if resource.cdi or resource.api is Api.DRA]
    )
    if not names:
        return
    remedy = "set `enable_cdi = true` in containerd's config.toml, and restart it"
    if host.platform.containerd_cdi == "false":
        problem = (
            f"containerd has CDI off, so the containers of {names} start without their devices"
        )
        yield Finding(FAULT, "cdi", problem, remedy)
    elif host.platform.containerd_cdi == "unset":
        problem = f"{names} needs CDI, which containerd has on by itself only from 2.0"
        yield Finding(WARNING, "cdi", problem, remedy)


def _kubelet_unreachable(host: HostFacts) -> Iterator[Finding]:
    scan = host.scan
    if not scan.has_kubelet:
        problem = f"kubelet's socket {scan.kubelet_socket} is missing"
        remedy = (
            "start kubelet, or say where it is with --kubelet-dir (`devicePluginDir` in the chart)"
        )
        yield Finding(FAULT, "kubelet", problem, remedy)
    elif scan.granted is None:
        problem = "neither kubelet's checkpoint nor its PodResources can be read"
        yield Finding(WARNING, "kubelet", problem, scan.kubelet_remedy)


def _serve_not_running(host: HostFacts) -> Iterator[Finding]:
    """`serve` is not running. Where it never has, that is only the next step of the install."""
    scan = host.scan
    if scan.serving is False and scan.has_served:
        problem = "`serve` is not running, so no pod can start with a device"
        remedy = "mend what `kubectl logs --previous` shows for this node's pod of the plugin"
        yield Finding(FAULT, "serve", problem, remedy)
    elif scan.serving is False and scan.has_kubelet and any(host.state.offered()):
        problem = "`serve` has not run on this node, so kubelet is offered no device yet"
        remedy = "install the chart; or, if `serve` has another --state-dir, give that here too"
        yield Finding(WARNING, "serve", problem, remedy)


def _vanished_devices(host: HostFacts) -> Iterator[Finding]:
    """`serve` advertises devices that are gone from the host."""
    for device_id in host.scan.vanished:
        yield quote(FAULT, devicereasons.gone(device_id), device_id)


def _fewer_than_expected(host: HostFacts) -> Iterator[Finding]:
    for name, pool in host.state.pools.items():
        if missing := host.state.shortfall(pool):
            expected = pool.resource.expect or 0
            what = "cards" if pool.resource.is_on_demand else "devices"
            problem = f"{name} has only {expected - missing} of the {expected} {what} expected here"
            remedy = (
                f"{run('list --all')}, and mend what it says of each; put back a card that it "
                "does not list, or lower `expect`"
            )
            yield Finding(FAULT, "expect", problem, remedy)


def _labels_unknown(host: HostFacts) -> Iterator[Finding]:
    """Resources select nodes by their labels, and this node's are not known."""
    if undecided := dict.fromkeys(resource.name for resource in host.state.config.undecided):
        problem = f"this node's labels are not known, so {', '.join(undecided)} cannot be served"
        remedy = "set `cluster.enabled: true` in the chart, or give --node-label"
        yield Finding(FAULT, "labels", problem, remedy)


def _extended_resource_dropped(host: HostFacts) -> Iterator[Finding]:
    """A DRA resource has `extendedResource: true`, but its DeviceClass lacks that, or is missing.

    Only a running `serve` reads the classes from the API server, so without it nothing is found.
    """
    for name in host.state.usage.not_extended:
        if name in host.state.usage.without_class:
            problem = (
                f"the DeviceClass {device_class(name)} does not exist, "
                f"so a pod that asks for {name} stays Pending"
            )
            remedy = (
                "run `helm upgrade` with these resources in the chart's values, "
                "which makes their DeviceClasses"
            )
            yield Finding(FAULT, "extended-resource", problem, remedy)
            continue
        yield Finding(
            FAULT,
            "extended-resource",
            f"the DeviceClass of {name} has no extendedResourceName, so a pod that asks for it "
            "in `limits` stays Pending; the API server drops that field while its feature is off",
            "turn on the feature gate DRAExtendedResource, which is on by itself from Kubernetes "
            "1.36, and upgrade the chart again",
        )


def _refused_at_gate(host: HostFacts) -> Iterator[Finding]:
    told_better = {stranger.pod for stranger in strangers.waiting(host.state)}  # by `tenantchecks`
    for wait in host.state.usage.waits:
        if wait.refused and wait.name not in told_better:
            problem = f"pod {wait.name or wait.pod} cannot start: {wait.problem}"
            yield Finding(FAULT, "gate", problem, wait.remedy, wait.devices[0])


def _pending_changes(host: HostFacts) -> Iterator[Finding]:
    """`prepare --watch` reports changes that it has not been able to make."""
    for change in host.state.usage.pending:
        severity = FAULT if change.failed else WARNING
        verb = "waits" if change.waiting else "cannot go on"
        problem = f"`prepare` {verb}: {change.problem}"
        yield Finding(severity, "prepare", problem, change.remedy, change.subject or None)


def _same_name_as_kubevirt(host: HostFacts) -> Iterator[Finding]:
    for name in host.scan.shared_with_kubevirt:
        # NVIDIA's plugin names its sockets as KubeVirt's does, so we cannot tell which it is.
        problem = (
            f"KubeVirt's own plugin, or NVIDIA's, serves {name} too, and kubelet cannot tell it "
            "from this one"
        )
        remedy = (
            "apply the patch of the command `kubevirt`, which stops KubeVirt's; "
            "`init --nvidia-names` prints the steps for NVIDIA's"
        )
        yield Finding(FAULT, "other-plugin", problem, remedy)


def _incomplete_look(host: HostFacts) -> Iterator[Finding]:
    """Something could not be read, so there may be holders that the look has missed."""
    for reason in host.scan.unseen:
        yield quote(WARNING, reason)


def _broken_config(host: HostFacts) -> Iterator[Finding]:
    if broken := host.broken_config:
        yield Finding(FAULT, "config", broken.problem, broken.remedy)


def _cgroups_not_found(host: HostFacts) -> Iterator[Finding]:
    """The hand-off guard cannot find pods' cgroups, by which it tells that a pod is gone.

    Either a pod that waits at the gate has no cgroup (`missing`), or kubelet has pods (`listed`)
    and no pod's cgroup can be seen at all.
    """
    guards = host.state.config.guards - {Guard.OFF}
    pods = host.scan.pods
    sees_no_pod = pods.listed and not pods.seen
    if not guards or not (pods.missing or sees_no_pod):
        return
    # The full guard can still go by open files. One that looks only for pods has nothing left.
    by_processes = guards == {Guard.FULL}
    who = f"pod {pods.missing[0]}" if pods.missing else "any pod"
    reason = holderreasons.no_cgroup(who, by_processes=by_processes)
    yield Finding(WARNING if by_processes else FAULT, "cgroups", reason.problem, reason.remedy)


CHECKS: tuple[Callable[[HostFacts], Iterator[Finding]], ...] = (
    _no_iommu,
    _no_interrupt_remapping,
    _no_vfio_driver,
    _no_iommu_backend,
    _cdi_off,
    _kubelet_unreachable,
    _serve_not_running,
    _vanished_devices,
    _fewer_than_expected,
    _labels_unknown,
    _extended_resource_dropped,
    _refused_at_gate,
    _pending_changes,
    _same_name_as_kubevirt,
    _incomplete_look,
    _broken_config,
    _cgroups_not_found,
)
"""The checks, in the order of their findings."""
