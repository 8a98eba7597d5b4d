"""The remedies of `kubectl vfio why`, after each of which devices must no longer be the cause."""

from deviceplugin.sim.rig import until
from tests import usb
from tests.fleet import GPU, PODS, pod_manifest
from tests.kubectl import allow, as_json, said
from tests.remedies import storage
from tests.remedies.kubectlvfio import NODE, join, join_with_gpu, run_kubectl, run_ours
from tests.remedies.table import Trouble, row
from tests.support import GPUS, config, health_becomes, path_of, resource, run_pod
from tests.tenants import DRIVES, A, Tenants
from tests.virtcontroller import VirtController

_REFUSALS = "fleet.refusals"
_UNSCHEDULED = "fleet.unscheduled"
_WHY = "fleet.why"
_CLASS = "vfio-local-10de-2236.vfio.local"
_UNRETAINED_CLASS = "vfio-local-10de-2236.unretained.vfio.local"
_BY_CLASS = "deviceclass.resource.kubernetes.io/"
_PERMIT = "run `kubectl vfio kubevirt --permit`"


def _stopped(fleet, target, step, *flags):
    """A pod or a VM that devices stop, until `step(remedy)` has been taken."""

    def has_no_cause():
        return not as_json(fleet, "why", target, *flags)["causes"]

    def follow(remedy):
        step(remedy)
        until(has_no_cause, pause=0.1)

    return Trouble(lambda: said(fleet, "why", target, *flags), follow)


def _make_pod_anew(fleet, **spec):
    fleet.plane.api("DELETE", f"{PODS}/a?gracePeriodSeconds=0", also=[404])
    fleet.plane.apply(pod_manifest("a", **spec))


@row(
    f"{_REFUSALS}._permit_remedy",
    f"{_REFUSALS}._remedy_for_wait",
    problem=f"KubeVirt does not permit {GPUS}",
    remedy=f"{_PERMIT}. Then, to have KubeVirt try again at once, "
    "run `kubectl annotate vmi it -n default ... --overwrite`",
)
def vm_whose_device_is_not_permitted(fleet, rig):
    join_with_gpu(fleet, rig)
    kubevirt = VirtController(fleet)
    kubevirt.start(GPUS)

    def step(remedy):
        run_ours(fleet, remedy)
        assert not kubevirt.sync()
        run_kubectl(fleet, remedy, "annotate")
        assert kubevirt.sync()

    return _stopped(fleet, "vm/it", step)


@row(
    f"{_REFUSALS}._permit_remedy",
    problem="KubeVirt's feature gate HostDevices is off",
    remedy=f"ask the cluster's operator to {_PERMIT}",
)
def tenants_vm_while_the_feature_gate_is_off(fleet, rig):
    join_with_gpu(fleet, rig)
    kubevirt = VirtController(fleet)
    kubevirt.permit(GPUS, gates=())
    kubevirt.stopped_vm(GPUS)
    kinds = "virtualmachines", "virtualmachineinstances", "kubevirts"
    allow(fleet, "theo", *(("kubevirt.io", kind) for kind in kinds))
    return _stopped(fleet, "vm/it", lambda remedy: run_ours(fleet, remedy), "--as=theo")


@row(
    f"{_REFUSALS}._remedy_for_name",
    problem="KubeVirt does not permit b.io/fpga",
    remedy="it is another plugin's, so run `kubectl vfio kubevirt --permit --also b.io/fpga`",
)
def vm_with_another_plugins_device(fleet, rig):
    join_with_gpu(fleet, rig)
    fleet.allocatable(NODE, {"b.io/fpga": 1})
    kubevirt = VirtController(fleet)
    kubevirt.stopped_vm("b.io/fpga")

    def step(remedy):
        run_ours(fleet, remedy)
        assert kubevirt.start("b.io/fpga")

    return _stopped(fleet, "vm/it", step)


@row(
    f"{_REFUSALS}._remedy_for_name",
    problem="KubeVirt does not permit vfio.local/10de_2263",
    remedy=f"ask for a resource that some node has ... did you mean {GPUS}?",
)
def vm_with_a_mistyped_device(fleet, rig):
    join_with_gpu(fleet, rig)
    kubevirt = VirtController(fleet)
    kubevirt.permit(GPUS)
    kubevirt.stopped_vm("vfio.local/10de_2263")
    return _stopped(fleet, "vm/it", lambda _: kubevirt.stopped_vm(GPUS))


@row(
    f"{_UNSCHEDULED}._missing_classes",
    problem=f"the DeviceClass {_CLASS} does not exist",
    remedy="run `helm upgrade` with its resource in the chart's values",
)
def pod_whose_device_class_is_missing(fleet, rig):
    join_with_gpu(fleet, rig, api="dra")
    stored = fleet.plane.api("GET", f"/apis/resource.k8s.io/v1/deviceclasses/{_CLASS}")
    made_by_helm = {**stored, "metadata": {"name": _CLASS}}
    fleet.callback(fleet.plane.apply, made_by_helm)  # the other tests need it
    fleet.plane.api("DELETE", path_of(made_by_helm))
    _make_pod_anew(fleet, limits={_BY_CLASS + _CLASS: 1})
    return _stopped(fleet, "a", lambda _: fleet.plane.apply(made_by_helm))


@row(
    f"{_UNSCHEDULED}._kept_for_others",
    problem=f"{GPUS} is kept for the namespace kube-system",
    remedy="start it in that namespace, or have it ask for another resource",
)
def pod_whose_resource_is_another_namespaces(fleet, rig):
    rig.host.add(A, group=1)
    rig.configure(config(resource(GPUS, {"address": A}, retainFor="kube-system")))
    join(fleet, rig, free=1)
    _make_pod_anew(fleet, limits={GPUS: 1})
    namespaces = ["default"]

    def follow(_):
        namespaces.append("kube-system")
        fleet.plane.apply(pod_manifest("a", "kube-system", limits={GPUS: 1}))
        Tenants(rig, GPUS).run("kube-system")

    return Trouble(lambda: said(fleet, "why", "a", "-n", namespaces[-1]), follow)


def _pod_and_a_drive_of_team_a(fleet, rig, drives, asks_for=GPUS, **settings):
    """The drive is served under the name whose DeviceClasses the cluster has."""
    drive = storage.nvme(rig, drives)
    rig.configure(config(resource(GPUS, {"id": "144d:a808"}, **settings)))
    storage.read_serial(rig)
    storage.succeeds(rig, "retain", A, "--for=team-a")
    join(fleet, rig, retained=1)
    _make_pod_anew(fleet, limits={asks_for: 1})
    return drive


@row(
    f"{_UNSCHEDULED}._remedy_for_retained",
    problem=f"{A} on {NODE} is retained for team-a",
    remedy=f"have it ask for another resource. Only if team-a is done with that device: "
    f"to pass it on with its data, run `kubectl vfio retain {NODE} {A} --for default`",
)
def pod_that_is_to_get_another_namespaces_data(fleet, rig, drives):
    _pod_and_a_drive_of_team_a(fleet, rig, drives)
    return _stopped(fleet, "a", lambda remedy: run_ours(fleet, remedy))


@row(
    f"{_UNSCHEDULED}._remedy_for_retained",
    problem=f"{A} on {NODE} is retained for team-a",
    remedy=f"; to erase it, run `kubectl vfio release {NODE} {A} --erase`",
)
def pod_that_is_to_get_another_namespaces_drive_blank(fleet, rig, drives, watch):
    drive = _pod_and_a_drive_of_team_a(fleet, rig, drives)
    watch()

    def step(remedy):
        run_ours(fleet, remedy)
        until(lambda: not drive.has_secret)

    return _stopped(fleet, "a", step)


@row(
    f"{_UNSCHEDULED}._remedy_for_retained",
    problem=f"{A} on {NODE} is retained for team-a",
    remedy=f"to free it with its data, run `kubectl vfio release {NODE} {A} --keep-data`",
)
def pod_that_asks_for_an_unretained_drive(fleet, rig, drives):
    _pod_and_a_drive_of_team_a(fleet, rig, drives, _BY_CLASS + _UNRETAINED_CLASS, api="dra")
    return _stopped(fleet, "a", lambda remedy: run_ours(fleet, remedy))


@row(
    "doctor.tenantchecks._remedy_by_stopping",
    problem=f"can never start, since {A} is kept for the namespace default",
    remedy="stop its VM, or whatever else would make it anew",
)
def pod_whose_drive_is_granted_to_a_stranger(fleet, rig):
    storage.hba(rig)
    storage.succeeds(rig, "retain", A, "--for=default")
    join(fleet, rig, retained=1)
    tenants = Tenants(rig)
    stranger = tenants.admit("team-b")
    storage.gate(rig)()
    _make_pod_anew(fleet, limits={DRIVES: 1})
    return _stopped(fleet, "a", lambda _: tenants.end(stranger))


@row(
    f"{_WHY}._device_troubles",
    problem=f"{GPUS} is no longer served on {NODE}",
    remedy="serve it there again, or delete the pod, so that a new one goes elsewhere",
)
def pod_on_a_node_that_has_dropped_its_resource(fleet, rig):
    rig.host.add(A, group=1)
    rig.configure(config())
    join(fleet, rig)
    _make_pod_anew(fleet, limits={GPUS: 1}, nodeName=NODE)
    return _stopped(fleet, "a", lambda _: rig.configure(config(GPU)))


def _fail(fleet, pod):
    status = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "Allocate failed"}
    fleet.plane.merge(f"{PODS}/{pod}/status", {"status": status})


@row(
    f"{_WHY}._remedy_for_failed",
    problem="kubelet could not give it a device",
    remedy="it has to be deleted and made anew",
)
def pod_that_kubelet_has_failed(fleet, rig):
    join_with_gpu(fleet, rig)
    _make_pod_anew(fleet, limits={GPUS: 1}, nodeName=NODE)
    _fail(fleet, "a")
    return _stopped(fleet, "a", lambda _: _make_pod_anew(fleet, limits={GPUS: 1}, nodeName=NODE))


@row(
    f"{_WHY}._remedy_for_failed",
    problem="kubelet could not give it a device",
    remedy="it needs a new pod, which KubeVirt makes by itself under the runStrategy Always or "
    "RerunOnFailure; under Manual, run `virtctl start it -n default`",
)
def vm_that_kubelet_has_failed(fleet, rig):
    join_with_gpu(fleet, rig)
    kubevirt = VirtController(fleet)
    kubevirt.permit(GPUS)
    kubevirt.start(GPUS, nodeName=NODE)
    _fail(fleet, "launcher")
    return _stopped(fleet, "vm/it", lambda _: kubevirt.start(GPUS, nodeName=NODE))


@row(
    f"{_WHY}._remedy_for_lost",
    problem="the VM has lost 1-2",
    remedy=". To restart it, run `virtctl restart it -n default`",
)
def vm_whose_usb_device_was_replugged(fleet, rig):
    name = "a.io/zigbee"
    usb.plug(rig.host, "1-2", 8)
    rig.configure(config(resource(name, {"usbId": usb.DONGLE})))
    join(fleet, rig, free=1)
    kubevirt = VirtController(fleet)
    kubevirt.permit(name)

    def start_vm():
        health_becomes(rig, name, {"1-2": True})
        uid = kubevirt.start(name, nodeName=NODE)
        run_pod(rig, uid, {name: ["1-2"]})
        fleet.plane.merge(f"{PODS}/launcher/status", {"status": {"phase": "Running"}})
        until(lambda: fleet.status(NODE)["devices"][0].get("pod", {}).get("uid") == uid)
        return uid

    first = start_vm()
    usb.unplug(rig.host, "1-2")
    usb.plug(rig.host, "1-2", 9)

    def restart(_):
        Tenants(rig).end(first)
        start_vm()

    return _stopped(fleet, "vm/it", restart)
