"""The remedies that several commands of `kubectl vfio` share. None needs a shell on a node."""

import re
from enum import StrEnum

from deviceplugin.core.names import PROGRAM
from deviceplugin.fleet.nodereport import POD_LABEL
from deviceplugin.fleet.reported import Described, Reported

_NVME_CLASS = "0108"


class Staleness(StrEnum):
    """The usual values of `Reported.stale`. Any other says why the report cannot be decoded."""

    MAY_NOT_LIST_NODES = "you may not list Nodes, to see whether it is ready"
    MAY_NOT_LIST_PODS = "you may not list the plugin's pods, to see whether its own is ready"
    NODE_NOT_READY = "the node is not ready"
    NO_PLUGIN = "no pod of the plugin runs there"
    PLUGIN_NOT_READY = "its plugin is not known to be ready"
    NO_OBJECT = "it runs the plugin, but has never reported"
    NO_STATUS = "it has never reported"


def remedy_for_rights() -> str:
    """How to get the right to read all that `kubectl vfio` shows."""
    return "ask for the chart's ClusterRole that ends in -viewer"


def remedy_for_stale(node: Reported) -> str:
    """How to make a stale report current. No node is named, so that alike findings are merged."""
    if node.stale not in list(Staleness):
        return "use the same release for `kubectl vfio` and for the plugin"
    if node.stale in (Staleness.MAY_NOT_LIST_NODES, Staleness.MAY_NOT_LIST_PODS):
        return remedy_for_rights()
    if node.stale is Staleness.NODE_NOT_READY:
        return "bring the node back; `kubectl describe node NODE` says what ails it"
    if node.stale is Staleness.NO_PLUGIN:
        return (
            "let the chart's `nodeSelector` and `tolerations` include the node; or if it is meant "
            "to have no plugin, run `kubectl delete vfionode NODE`"
        )
    return (
        "mend what `kubectl logs` or `kubectl describe` says of its plugin's pod, which "
        f"`kubectl get pods -A -l {POD_LABEL} -o wide` names"
    )


def exec_prefix(node: Reported, container: str = "plugin") -> str:
    """The words to put before one of the node's own commands, to run it in the plugin's pod.

    Only the container `prepare` can change hardware.
    """
    namespace, _, pod = node.report.pod.partition("/")
    return f"kubectl exec -n {namespace} {pod} -c {container} --"


def on_node(node: Reported, arguments: str, container: str = "plugin") -> str:
    """One of the node's own commands, in backquotes, as it can be typed on any machine."""
    if not node.report.pod:
        return f"`{PROGRAM} {arguments}` on {node.node}"
    return f"`{exec_prefix(node, container)} {PROGRAM} {arguments}`"


def with_kubectl(text: str, node: str) -> str:
    """A node's words, with each of its commands that `kubectl vfio` also has spelled that way."""
    text = re.sub(
        f"`{PROGRAM} (quarantine|retain|release|assign) ",
        lambda found: f"`kubectl vfio {found[1]} {node} ",
        text,
    )
    return text.replace(f"`{PROGRAM} init`", "`kubectl vfio init`")


def quotes_node_command(text: str) -> bool:
    """Whether a node's words advise one of its own commands, which needs `how_to_run`."""
    return f"`{PROGRAM} " in text


def how_to_run(node: Reported) -> str:
    """How to run the commands that nodes advise, with this node as the example."""
    return (
        f"{PROGRAM} runs in the plugin's pod of the node in question. For {node.node}, put "
        f"`{exec_prefix(node)}` before it. A command that changes hardware needs "
        "`-c prepare` instead, which is there with `prepare.watch: true`."
    )


def may_be_nvme(described: Described) -> bool:
    """Whether a reported device or record may be an NVMe drive, the one kind that we can erase."""
    if pci_class := described.get("class"):
        return bool(pci_class.startswith(_NVME_CLASS))
    if "/usb" in (described["path"] or ""):
        return False
    # A record has no class, so only the host's driver tells.
    driver = described["driver"]
    return driver in (None, "nvme") or "vfio" in driver
