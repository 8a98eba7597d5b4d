"""The remedies of `kubectl vfio kubevirt`, on a real API server."""

import json
import re
import shlex

import yaml

from tests import usb
from tests.kubectl import quoted, said, succeeds
from tests.permitting import FLUX, HCO_BETA, WHOLE_CARD, Cluster, built_in, device_names
from tests.remedies.table import Trouble, row
from tests.support import resource
from tests.test_kubevirt import GPU, definition

COMMAND = "cli.kubectl.kubevirt"
ZIGBEE = resource("a.io/zigbee", {"usbId": usb.DONGLE})


def _permitting(cluster, flags, mend):
    """The trouble of a refused `--permit`, which has to work once `mend` has been given the remedy.

    `mend` may add to the list `flags`.
    """

    def follow(remedy):
        mend(remedy)
        succeeds(cluster.fleet, "kubevirt", "--permit", *flags)
        assert cluster.permitted_names()

    return Trouble(look=lambda: cluster.said("--permit", *flags), follow=follow)


@row(
    f"{COMMAND}._read_planned",
    problem="has no resources",
    remedy="uncomment those that you want, under `resources`",
)
def values_of_init_as_they_were_written(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)
    cluster.install()
    cluster.node("one", lambda host: usb.plug(host, "1-2", 3))
    cluster.values.write_text(fleet.kubectl("init").stdout)

    def uncomment(_remedy):
        cluster.values.write_text(re.sub(r"(?m)^  # ", "  ", cluster.values.read_text()))

    return _permitting(cluster, [f"--config={cluster.values}"], uncomment)


@row(
    f"{COMMAND}.kubevirt",
    problem="no node has any resource yet",
    remedy="give your values with `--config FILE`; if you have none yet, "
    "`kubectl vfio init` prints some to choose from",
)
def permit_with_nothing_installed(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)
    cluster.install()
    cluster.node("one")
    flags = []
    return _permitting(cluster, flags, lambda _: flags.append(cluster.write_values(GPU)))


@row(
    f"{COMMAND}._print_example",
    problem="no node has any resource yet",
    remedy="install your values with `helm upgrade` first",
)
def vm_with_nothing_installed(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)
    cluster.install()
    cluster.node("one")

    def follow(_remedy):
        cluster.install(GPU)
        cluster.deliver()
        assert device_names(cluster.printed("--vm=a.io/gpu")) == ["a.io/gpu"]

    return Trouble(look=lambda: cluster.said("--vm=a.io/gpu"), follow=follow)


@row(
    f"{COMMAND}._settings",
    problem="this cluster has no KubeVirt resource",
    remedy="install KubeVirt first, or choose another cluster with --context",
)
def kubevirt_is_not_installed(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)
    cluster.remove_kubevirt()
    return _permitting(cluster, [cluster.write_values(GPU)], lambda _: cluster.set_kubevirt(None))


@row(
    f"{COMMAND}._permit",
    problem="somebody keeps changing the KubeVirt default/it",
    remedy="run this again once that has stopped",
)
def kubevirt_keeps_being_changed(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)
    edits = [{"status": {"step": step}} for step in range(100)]
    flags = [cluster.write_values(GPU), cluster.with_rival(edits)]
    return _permitting(cluster, flags, lambda _: edits.clear())


@row(
    f"{COMMAND}._print_for_manager",
    problem="Flux manages the KubeVirt default/it and would undo the patch",
    remedy="merge the printed settings into the source of that resource, and commit that",
)
def flux_would_undo_the_patch(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)
    cluster.set_kubevirt(None, metadata=FLUX)
    flags = [cluster.write_values(GPU)]

    def commit(_remedy):
        printed = yaml.safe_load(cluster.run("--permit", *flags).stdout)
        cluster.plane.merge(cluster.path, printed)

    return _permitting(cluster, flags, commit)


@row(
    "kubevirt.calls.apply",
    problem='unknown field "spec.permittedHostDevices.usbHostDevices"',
    remedy="nothing was changed; if that is about an unknown field, upgrade KubeVirt",
)
def version_that_knows_no_usb(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)
    old = definition(HCO_BETA)
    spec = old["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    del spec["properties"]["permittedHostDevices"]["properties"]["usbHostDevices"]
    cluster.set_hyperconverged(HCO_BETA, None, old)
    values = cluster.write_values(ZIGBEE)

    def look():
        answer = cluster.said("--permit", values)
        assert cluster.permitted_names() == ({"a.io/zigbee"} if "Patched" in answer else set())
        return answer

    return Trouble(look=look, follow=lambda _: cluster.plane.define(definition(HCO_BETA)))


@row(
    "kubevirt.calls.needing",
    problem="cannot patch resource",
    remedy="have an administrator run this, or ask for the right to patch kubevirts",
)
def user_may_only_look_at_kubevirt(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)
    cluster.set_kubevirt({})
    kubevirts = "kubevirt.io", "kubevirts"
    flags = [cluster.write_values(GPU), cluster.allow("looker", ["list"], kubevirts)]
    return _permitting(
        cluster, flags, lambda _: cluster.allow("looker", ["list", "patch"], kubevirts)
    )


@row(
    "kubevirt.harm._not_listed",
    problem="KubeVirt would then refuse b.io/one, b.io/two",
    remedy="to permit those too, add `...`",
)
def vm_of_another_plugin_would_be_refused(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)
    cluster.controller.stopped_vm("b.io/one", "b.io/two")
    flags = [cluster.write_values(GPU)]

    def follow(remedy):
        flags.extend(shlex.split(remedy.split("`")[1]))
        succeeds(fleet, "kubevirt", "--permit", *flags)
        assert cluster.controller.start("b.io/one", "b.io/two", "a.io/gpu")

    return Trouble(look=lambda: cluster.said("--permit", *flags), follow=follow)


_STOPS_ITS_PLUGIN = {
    "problem": "this plugin is not known to serve those devices in its place",
    "remedy": "give our resource another name; or to serve those devices, "
    "make `...` the first of your resources",
}


@row("kubevirt.harm._loses_its_plugin", **_STOPS_ITS_PLUGIN)
def our_name_is_kubevirts_for_another_model(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)
    cluster.set_kubevirt({"pciHostDevices": [built_in("1002:744c", "a.io/gpu")]})
    cluster.running_vm("a.io/gpu", node="one")
    flags = [cluster.write_values(GPU)]
    return _permitting(cluster, flags, lambda _: cluster.write_values({**GPU, "name": "a.io/a10"}))


@row("kubevirt.harm._loses_its_plugin", **_STOPS_ITS_PLUGIN)
def usb_device_of_kubevirt_is_selected_by_its_port(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)
    selectors = [{"vendor": "0x529", "product": "1"}]
    cluster.set_kubevirt({"usb": [{"resourceName": "a.io/zigbee", "selectors": selectors}]})
    cluster.running_vm("a.io/zigbee", node="one")
    flags = [cluster.write_values(resource("a.io/zigbee", {"usbPort": "1-2"}))]
    return _permitting(
        cluster, flags, lambda remedy: cluster.write_values(json.loads(remedy.split("`")[1]))
    )


@row(
    "kubevirt.harm.reasons",
    problem="KubeVirt 1.8 refuses `hostDevices` that come by a claim",
    remedy="upgrade KubeVirt to 1.9 first",
)
def vm_with_a_claim_on_kubevirt_1_8(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)

    def run_version(version):
        cluster.set_kubevirt(None, status={"observedKubeVirtVersion": version})

    run_version("v1.8.4")
    by_claim = {"hostDevices": [{"name": "d", "claimName": "c", "requestName": "r"}]}
    cluster.controller.make("VirtualMachineInstance", {"domain": {"devices": by_claim}})
    return _permitting(cluster, [cluster.write_values(GPU)], lambda _: run_version("v1.9.0"))


@row(
    "kubevirt.checks.cluster_remedy",
    problem="a.io/gpu is not in KubeVirt's permittedHostDevices",
    remedy="run `kubectl vfio kubevirt --permit --config ...`",
)
def vm_for_a_file_that_is_not_permitted(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)
    cluster.set_kubevirt({})
    values = cluster.write_values(GPU)
    return Trouble(
        look=lambda: cluster.said("--vm=a.io/gpu", values),
        follow=lambda remedy: succeeds(fleet, *quoted(remedy, "kubectl vfio")[0]),
    )


@row(
    "kubevirt.checks.cluster_remedy",
    problem="KubeVirt's feature gate HostDevices is off",
    remedy="run `kubectl vfio kubevirt --permit`",
)
def doctor_finds_the_gate_off(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)
    cluster.install(GPU)
    cluster.node("one")
    return Trouble(
        look=lambda: said(fleet, "doctor"),
        follow=lambda remedy: succeeds(fleet, *quoted(remedy, "kubectl vfio")[0]),
    )


def _vm_for(cluster, names, mend):
    """The trouble of `--vm` for the list `names`, which `mend` may change."""

    def flags():
        return [f"--vm={name}" for name in names]

    def follow(remedy):
        mend(remedy)
        assert device_names(cluster.printed(*flags())) == names

    return Trouble(look=lambda: cluster.said(*flags()), follow=follow)


@row(
    "kubevirt.examples._nodes_with_all",
    problem="no one node has all of these resources: a.io/gpu is on one, and a.io/zigbee is on two",
    remedy="ask only for those of one node",
)
def vm_with_devices_of_two_nodes(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)
    cluster.install({**GPU, "nodes": "one"}, {**ZIGBEE, "nodes": "two"})
    cluster.node("one")
    cluster.node("two")
    names = ["a.io/gpu", "a.io/zigbee"]
    return _vm_for(cluster, names, lambda _: names.pop())


@row(
    "kubevirt.examples._why_pending",
    problem="no node is known to serve all of these resources",
    remedy="make their `nodes` and `nodeSelector` fit a node that runs the plugin",
)
def vm_with_a_resource_that_is_for_no_node(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)
    cluster.install({**GPU, "nodeSelector": {"rack": "b"}})
    cluster.node("one", labels={"rack": "a"})

    def correct(_remedy):
        cluster.install({**GPU, "nodeSelector": {"rack": "a"}})
        cluster.deliver()

    return _vm_for(cluster, ["a.io/gpu"], correct)


@row(
    "kubevirt.examples._on_unseen_cards",
    problem="this lacks any other function of that card",
    remedy="ask for those too, which are among a.io/gpu-audio",
)
def vm_with_a_card_that_no_node_has_shown(fleet, tmp_path):
    cluster = Cluster(fleet, tmp_path)
    flags = [cluster.write_values(*WHOLE_CARD), "--vm=a.io/gpu"]

    def follow(remedy):
        flags.append(f"--vm={remedy.split()[-1]}")
        assert device_names(cluster.printed(*flags)) == ["a.io/gpu", "a.io/gpu-audio"]

    return Trouble(look=lambda: cluster.said(*flags), follow=follow)
