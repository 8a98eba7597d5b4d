"""The part of `why` about a VM that has no pod: whether KubeVirt refuses it over its devices.

KubeVirt's settings show what it would refuse now. The VM's instance shows what it has refused, and
that outlasts its cause: KubeVirt doubles its wait after each try, and only a change of the instance
itself wakes it sooner. So each cause ends with a command that annotates the instance.
"""

import re
from collections.abc import Iterator

from deviceplugin.core.names import DOMAIN, PROGRAM
from deviceplugin.core.reasons import ASK_THE_OPERATOR
from deviceplugin.doctor.findings import Severity
from deviceplugin.fleet.explanation import Explanation, VmDetails, Workload
from deviceplugin.fleet.reported import Fleet
from deviceplugin.kubevirt import checks
from deviceplugin.kubevirt.permits import HOST_DEVICES_GATE, KubeVirtSettings

_NOT_PERMITTED = "permittedHostDevices"
_DENIED = "denied"
"""KubeVirt gives one reason for all pods that it cannot make, so only these words tell them apart.

The second is the API server's, for any admission policy or webhook.
"""


def check(workload: Workload, fleet: Fleet | None, answer: Explanation) -> None:
    """Adds to the answer whether KubeVirt keeps a VM from its devices."""
    vm = workload.vm
    if not vm:
        return
    if vm.settings:
        answer.causes += _causes_in_version(workload, vm, vm.settings)
    if workload.uid:  # KubeVirt has made the pod, and does not check its devices again
        return

    retry = _remedy_for_wait(workload, vm)
    then_retry = f". Then, to have KubeVirt try again at once, {retry}" if vm.refusal else ""
    if vm.settings:
        answer.causes += (c + then_retry for c in _causes_in_settings(workload, vm, fleet))
    if not vm.refusal or answer.causes:
        return
    if _NOT_PERMITTED in vm.refusal and vm.settings:
        answer.causes.append(
            "KubeVirt refused it before its devices were permitted, and may wait many minutes "
            f"before it tries again; to have it try now, {retry}"
        )
    elif _is_about_devices(vm.refusal, workload):
        answer.causes.append(
            f"KubeVirt could not make its pod: {vm.refusal}. Once that is mended, {retry}, "
            "or KubeVirt may wait many minutes before it tries again"
        )
    elif _DENIED in vm.refusal and workload.wants:
        answer.unchecked.append(f"whether its pod was denied for its devices: {vm.refusal}")


def _remedy_for_wait(workload: Workload, vm: VmDetails) -> str:
    """How to end KubeVirt's wait. The version makes the annotation differ from any earlier one."""
    return (
        f"run `kubectl annotate vmi {workload.name} -n {workload.namespace} "
        f"{DOMAIN}/retry={vm.instance_version} --overwrite`"
    )


def _causes_in_version(
    workload: Workload, vm: VmDetails, settings: KubeVirtSettings
) -> Iterator[str]:
    """Why this version of KubeVirt cannot give the VM the devices of its claims."""
    if not any(want.is_class for want in workload.wants):
        return
    for finding in checks.claim_findings(settings):
        # The warning is about `hostDevices` alone, and a VM may have its devices under `gpus`.
        if finding.severity is Severity.FAULT or vm.has_host_devices:
            yield f"{finding.problem}; {finding.remedy}"


def _causes_in_settings(workload: Workload, vm: VmDetails, fleet: Fleet | None) -> Iterator[str]:
    """The names that KubeVirt does not permit, or else the feature gate that is off."""
    settings = vm.settings
    assert settings
    refused = [name for name in vm.device_names if not checks.is_permitted(name, settings)]
    for name in refused:
        problem = f"KubeVirt does not permit {name} in its permittedHostDevices"
        yield f"{problem}; {_remedy_for_name(name, workload, fleet)}"

    # The gate is checked when an instance is made, and a HyperConverged always turns it on.
    needs_gate = vm.has_host_devices and not vm.instance_version and not settings.hyperconverged
    if needs_gate and not refused and HOST_DEVICES_GATE not in settings.feature_gates:
        yield f"KubeVirt's feature gate {HOST_DEVICES_GATE} is off; {_permit_remedy(fleet)}"


def _remedy_for_name(name: str, workload: Workload, fleet: Fleet | None) -> str:
    """How to have a name permitted. By itself, our command permits only the names that we serve."""
    if name in workload.served_by_others:
        return f"it is another plugin's, so run `kubectl vfio kubevirt --permit --also {name}`"
    if fleet and not any(node.resource_serving(name) for node in fleet.nodes):
        return "ask for a resource that some node has"
    return _permit_remedy(fleet)


def _permit_remedy(fleet: Fleet | None) -> str:
    permit = "run `kubectl vfio kubevirt --permit`"
    return permit if fleet else f"{ASK_THE_OPERATOR} to {permit}"


def _is_about_devices(refusal: str, workload: Workload) -> bool:
    """Whether a refusal names this plugin, as a policy of its chart does, or a wanted device."""
    names = _NOT_PERMITTED, PROGRAM, DOMAIN, *(want.name for want in workload.wants)
    # The lookahead keeps a.io/gpu from matching a.io/gpu2.
    return any(re.search(rf"{re.escape(name)}(?!\w)", refusal) for name in names)
