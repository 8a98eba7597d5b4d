"""Nodes that follow the chart's ConfigMap, as they do after `helm install`."""

from tests.sim.rig import Rig
from tests.support import config

_CONFIG_MAPS = "/api/v1/namespaces/kube-system/configmaps"
_OF_THE_CHART = "vfio-vfio-device-plugin"


def set_resources(fleet, *resources):
    """Edits the ConfigMap until the end of the test. Returns the text, for the nodes' files."""
    path, text = f"{_CONFIG_MAPS}/{_OF_THE_CHART}", config(*resources)
    fleet.callback(fleet.plane.merge, path, {"data": fleet.plane.api("GET", path)["data"]})
    fleet.plane.merge(path, {"data": {"config.yaml": text}})
    return text


def follower(fleet, name, plug_in, config_map=_OF_THE_CHART):
    """A node that has reported. `plug_in` gives its host the devices.

    With no `config_map`, the node has no configuration, as under `serveAll`.
    """
    rig = fleet.enter_context(Rig(name))
    fleet.rigs.append(rig)
    plug_in(rig.host)
    if config_map:
        rig.configure(fleet.plane.api("GET", f"{_CONFIG_MAPS}/{config_map}")["data"]["config.yaml"])
    rig.kubelet.start()
    rig.kubeconfig = fleet.plane.kubeconfig_for(fleet.register(name))
    rig.config_map = config_map or ""
    fleet.serve(rig)
    fleet.shows(name)
    return rig
