"""The remedies of `kubectl vfio init`, and of its wait for the nodes' reports."""

from tests import kubectl
from tests.fleet import GPU
from tests.installed import follower, set_resources
from tests.remedies import pci
from tests.remedies.table import Trouble, command, doctor, row
from tests.support import GPUS, config, resource

_INIT = "cli.kubectl.init"


def _card(host):
    host.add("01:00.0", group=1)


def _refusal(fleet, arguments, step):
    """A refusal of `init`. `step` follows the remedy, and returns the arguments to give then."""
    typed = [*arguments]

    def follow(remedy):
        typed[:] = step(remedy)
        assert "resources:" in kubectl.succeeds(fleet, *typed)

    return Trouble(lambda: kubectl.said(fleet, *typed), follow)


@row(
    "cli.kubectl.waiting._no_report",
    problem="no node of this cluster has reported",
    remedy="try again once `kubectl get pods -A -l vfio.local/reports -o wide` shows a ready "
    "plugin there; the chart needs `cluster.enabled: true` for that",
)
def init_before_any_plugin_is_ready(fleet):
    def start_plugin(_remedy):
        follower(fleet, "one", _card)
        return "init", "--timeout=0"

    return _refusal(fleet, ["init", "--timeout=0"], start_plugin)


@row(
    f"{_INIT}._configured",
    problem="the nodes follow different ConfigMaps",
    remedy="name a node: `kubectl vfio init NODE`",
)
def init_for_two_releases_of_the_chart(fleet):
    set_resources(fleet)
    metadata = {"name": "other-release", "namespace": "kube-system"}
    data = {"config.yaml": config(GPU)}
    fleet.plane.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
    follower(fleet, "one", _card)
    follower(fleet, "two", _card, config_map="other-release")

    def name_a_node(remedy):
        return kubectl.quoted(remedy.replace("NODE", "two"), "kubectl vfio")[0]

    return _refusal(fleet, ["init"], name_a_node)


@row(
    f"{_INIT}._configured",
    problem="the nodes' resources are in no ConfigMap of the chart",
    remedy="run `vfio-device-plugin init` in a plugin's pod, which has that file",
)
def init_for_nodes_with_a_file_of_their_own(fleet):
    rig = fleet.node("one")
    fleet.shows("one", free=2)
    looks = [lambda: kubectl.said(fleet, "init")]

    def follow(remedy):
        (arguments,) = kubectl.quoted(remedy, "vfio-device-plugin")
        looks.append(lambda: command(rig, *arguments).output)
        assert f"name: {GPUS}" in looks[-1]()

    return Trouble(lambda: looks[-1](), follow)


@row(
    f"{_INIT}.init",
    problem="the chart has `serveAll`, which values for one alone would end on every node",
    remedy="run `kubectl vfio init` with no node",
)
def init_for_one_node_under_serve_all(fleet):
    follower(fleet, "one", _card, config_map=None)
    return _refusal(fleet, ["init", "one"], lambda said: kubectl.quoted(said, "kubectl vfio")[0])


@row(
    f"{_INIT}.init",
    problem="the devices of one are unknown",
    remedy="see `kubectl vfio doctor`, and try again once that is mended",
)
def init_while_the_only_node_is_down(fleet):
    set_resources(fleet)
    follower(fleet, "one", _card)
    fleet.set_ready("one", False)

    def mend(remedy):
        (doctor,) = kubectl.quoted(remedy, "kubectl vfio")
        assert "bring the node back" in kubectl.said(fleet, *doctor)
        fleet.set_ready("one", True)
        return ["init"]

    return _refusal(fleet, ["init"], mend)


@row(
    "doctor.declaration._hidden_functions",
    problem="a.io/audio does not offer 0000:01:00.1, since its IOMMU group goes with 0000:01:00.0",
    remedy="give both resources `unit: function`, and have the VM ask for both",
)
def audio_in_the_group_of_its_gpu(rig):
    rig.host.add(pci.GPU, group=1)
    rig.host.add(pci.AUDIO, "10de:1aef", group=1, pci_class="040300")

    def declare(**settings):
        audio = resource("a.io/audio", {"id": "10de:1aef"}, **settings)
        pci.declare(rig, pci.gpus(**settings), audio)

    declare()
    return pci.mended_by(
        rig, doctor(rig), lambda said: declare(**pci.pasted(said, "unit")), offers=2
    )
