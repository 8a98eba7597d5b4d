"""The remedies of `kubectl vfio doctor` for reports that are stale, cut short or behind."""

import json
import re

from deviceplugin.sim.rig import until
from tests import usb
from tests.fleet import GPU, PLUGIN_PODS, VFIONODES, address
from tests.kubectl import said
from tests.remedies import storage
from tests.remedies.kubectlvfio import (
    EXEC,
    NODE,
    doctor,
    join,
    join_with_gpu,
    refused,
    run_in_pod,
    run_kubectl,
    set_plugin_ready,
)
from tests.remedies.table import Trouble, commands_in_remedy, row
from tests.support import config, flat, path_of, resource

_STALE = "fleet.advice.remedy_for_stale"
_CHECKS = "fleet.checks"
_CONFIG_MAP = "vfio-vfio-device-plugin"
_SEE_THE_POD = (
    "mend what `kubectl logs` or `kubectl describe` says of its plugin's pod, which "
    "`kubectl get pods -A -l vfio.local/reports -o wide` names"
)


@row(
    _STALE,
    problem="its report is stale: the node is not ready",
    remedy="bring the node back; `kubectl describe node NODE` says what ails it",
)
def node_that_is_down(fleet, rig):
    join_with_gpu(fleet, rig)
    fleet.set_ready(NODE, False)

    def follow(remedy):
        assert "Ready False" in flat(run_kubectl(fleet, remedy, "describe"))
        fleet.set_ready(NODE, True)

    return Trouble(doctor(fleet), follow)


@row(
    _STALE,
    problem="no pod of the plugin runs there",
    remedy="let the chart's `nodeSelector` and `tolerations` include the node; or if it is meant "
    "to have no plugin, run `kubectl delete vfionode NODE`",
)
def node_that_the_plugin_has_left(fleet, rig):
    join_with_gpu(fleet, rig)
    rig.kill()
    fleet.plane.api("DELETE", f"{PLUGIN_PODS}/plugin-{NODE}?gracePeriodSeconds=0")
    return Trouble(doctor(fleet), lambda remedy: run_kubectl(fleet, remedy, "delete"))


@row(_STALE, problem="its plugin is not known to be ready", remedy=_SEE_THE_POD)
def plugin_that_has_crashed(fleet, rig):
    join_with_gpu(fleet, rig)
    rig.kill()
    set_plugin_ready(fleet, False)

    def follow(remedy):
        assert f"plugin-{NODE}" in run_kubectl(fleet, remedy, "get")
        fleet.serve(rig)
        set_plugin_ready(fleet, True)

    return Trouble(doctor(fleet), follow)


@row(_STALE, problem=f"there is no report of {NODE} to go by", remedy=_SEE_THE_POD)
def order_for_a_node_that_has_never_reported(fleet, rig):
    storage.hba(rig)
    fleet.register(NODE)
    return refused(fleet, ["retain", NODE, address(1), "--for=default"], lambda _: join(fleet, rig))


@row(
    _STALE,
    problem="this release cannot read it",
    remedy="use the same release for `kubectl vfio` and for the plugin",
)
def report_of_a_later_release(fleet, rig):
    storage.hba(rig)
    join(fleet, rig)
    rig.kill()
    fleet.plane.merge(f"{VFIONODES}/{NODE}/status", {"status": {"resources": "of another shape"}})
    assert "use the same release" in said(fleet, "retain", NODE, address(1), "--for=default")
    return Trouble(doctor(fleet), lambda _: fleet.serve(rig))


@row(
    f"{_CHECKS}._gaps_of_fleet",
    problem="no node reports its devices",
    remedy="let the chart's `nodeSelector` and `tolerations` include some node; "
    "if they do, `kubectl describe` of its DaemonSet says why that has no pod",
)
def plugin_that_runs_nowhere(fleet, rig):
    return Trouble(doctor(fleet), lambda _: join_with_gpu(fleet, rig))


def _findings_in_pod(fleet, rig, remedy):
    """Runs the node's own `doctor` as advised, and returns what it prints."""
    assert f"put `{EXEC} -c plugin --` before it" in said(fleet, "doctor")
    return flat(run_in_pod(rig, remedy).output)


@row(
    f"{_CHECKS}._gaps_of_node",
    problem="findings out",
    remedy="mend those that it shows, to make room; to see them all now, "
    "run `vfio-device-plugin doctor` there",
)
def more_findings_than_a_report_has_room_for(fleet, rig):
    models = {f"a.io/card{number}": f"1234:{number:04}" for number in range(40)}
    join_with_gpu(fleet, rig, *(resource(name, {"id": id_}) for name, id_ in models.items()))

    def follow(remedy):
        shown = _findings_in_pod(fleet, rig, remedy)
        assert all(name in shown for name in models)
        rig.configure(config(GPU))

    return Trouble(doctor(fleet), follow)


@row(
    "fleet.nodereport._shortened",
    problem="is on driver nouveau",
    remedy="the remedy is too long for a report, so "
    "run `vfio-device-plugin doctor` there to see it",
)
def remedy_that_names_very_many_devices(fleet, rig, stepped):
    for number in range(1, 63):
        rig.host.add(address(number), group=number, driver="nouveau")
    rig.configure(config(GPU))
    join(fleet, rig, withheld=62)

    def follow(remedy):
        shown = _findings_in_pod(fleet, rig, remedy)
        commands_in_remedy(rig)(re.search(r"`vfio-device-plugin bind [^`]*`", shown)[0])
        fleet.shows(NODE, free=62)

    return Trouble(doctor(fleet), follow)


def _chart_config_map(fleet):
    return fleet.plane.api("GET", f"/api/v1/namespaces/kube-system/configmaps/{_CONFIG_MAP}")


@row(
    f"{_CHECKS}._config_lag",
    problem=f"but the ConfigMap kube-system/{_CONFIG_MAP} has",
    remedy="kubelet passes an edit on within a minute or two; "
    "if the plugin then refuses it, another finding says why",
)
def edit_that_has_yet_to_reach_a_node(fleet, rig):
    rig.configure(config(GPU))
    join(fleet, rig, config_map=_CONFIG_MAP)

    def as_kubelet(_):
        rig.configure("resources: broken")
        until(lambda: "keeping the last good configuration" in doctor(fleet)(), pause=0.1)
        rig.configure(_chart_config_map(fleet)["data"]["config.yaml"])

    return Trouble(doctor(fleet), as_kubelet)


@row(
    f"{_CHECKS}._config_lag",
    problem=f"the ConfigMap kube-system/{_CONFIG_MAP}, which does not exist",
    remedy="run `helm upgrade`, which makes it anew",
)
def deleted_config_map(fleet, rig):
    stored = _chart_config_map(fleet)
    made_by_helm = {**stored, "metadata": {"name": _CONFIG_MAP, "namespace": "kube-system"}}
    rig.configure(stored["data"]["config.yaml"])
    join(fleet, rig, config_map=_CONFIG_MAP)
    fleet.callback(fleet.plane.apply, made_by_helm)  # the other tests need it
    fleet.plane.api("DELETE", path_of(made_by_helm))
    return Trouble(doctor(fleet), lambda _: fleet.plane.apply(made_by_helm))


@row(f"{_CHECKS}._config_lag", problem="and most run", remedy="give it the same file as the others")
def node_with_a_file_of_its_own(fleet, rig):
    usual = fleet.node("a-first-node", 1)
    join_with_gpu(fleet, rig, expect=1)
    return Trouble(doctor(fleet), lambda _: rig.configure(usual.config_file.read_text()))


@row(
    f"{_CHECKS}._unmatched_serials",
    problem="no node has the device of a.io/zigbee",
    remedy="plug it in, or correct the serial; on its node, "
    "run `vfio-device-plugin list --all -o json` to see every device's",
)
def serial_that_no_node_has(fleet, rig):
    def declare(serial):
        rig.configure(config(resource("a.io/zigbee", {"usbId": usb.DONGLE, "serial": serial})))

    usb.plug(rig.host, "1-2", 8, serial="Z1")
    declare("Z7")
    join(fleet, rig)

    def follow(remedy):
        devices = json.loads(run_in_pod(rig, remedy).stdout)["devices"]
        declare(next(device["serial"] for device in devices if device["usbId"] == usb.DONGLE))
        fleet.shows(NODE, free=1)

    return Trouble(doctor(fleet), follow)


@row(
    f"{_CHECKS}._unmatched_serials",
    problem="no node is known to have the device of example.com/drive",
    remedy="it may be on a node whose report is stale, or that has yet to read a serial, "
    "so mend those findings first",
)
def serial_that_a_node_has_yet_to_read(fleet, rig, drives):
    storage.nvme(rig, drives, selector={"serial": "S1"})
    join(fleet, rig)

    def follow(_):
        run_in_pod(rig, re.search(r"`vfio-device-plugin selftest [^`]*`", doctor(fleet)())[0])
        until(lambda: "the device of" not in doctor(fleet)(), pause=0.1)

    return Trouble(doctor(fleet), follow)
