"""What the rows about `kubectl vfio` share."""

import re
import shlex

from deviceplugin.sim.rig import until
from tests.fleet import GPU, PLUGIN_PODS, address
from tests.kubectl import as_json, invoke, quoted, said, succeeds
from tests.remedies.table import Trouble, command
from tests.support import config

NODE = "node-1"
"""The name of the node that the fixture `rig` is."""
EXEC = f"kubectl exec -n kube-system plugin-{NODE}"


def join(fleet, rig, *, config_map="", **totals):
    """Makes the rig a node of the cluster, and waits until it has reported these totals."""
    fleet.namespace("team-a")  # or what is retained for it would count as unknown
    rig.kubelet.start()
    rig.kubeconfig = fleet.plane.kubeconfig_for(fleet.register(rig.node_name))
    rig.config_map = config_map
    fleet.serve(rig)
    fleet.shows(rig.node_name, **totals)


def join_with_gpu(fleet, rig, *more_resources, **settings):
    """Makes the rig a node that offers one GPU. `settings` are those of its resource."""
    rig.host.add(address(1), group=1)
    rig.configure(config({**GPU, **settings}, *more_resources))
    join(fleet, rig, free=1)


def set_plugin_ready(fleet, is_ready):
    status = {"name": "main", "ready": is_ready, "state": {"running": {}}, "image": "none"}
    patch = {"status": {"containerStatuses": [status]}}
    fleet.plane.merge(f"{PLUGIN_PODS}/plugin-{NODE}/status", patch)


def doctor(fleet, *flags):
    """A `look` that reads the findings of `kubectl vfio doctor`."""

    def look():
        found = as_json(fleet, "doctor", *flags)["findings"]
        return "\n".join(f"{each['problem']}; {each['remedy']}" for each in found)

    return look


def refused(fleet, arguments, step):
    """A command that is refused, and that has to succeed after `step(remedy)`.

    If the remedy is to give other arguments, `step` returns them as a list.
    """
    outputs = []

    def look():
        return outputs[-1] if outputs else said(fleet, *arguments)

    def succeeds_now(again):
        result = invoke(fleet, *again)
        outputs.append(f"{result.output} {result.exception or ''}")
        print(outputs[-1])
        return result.exit_code == 0

    def follow(remedy):
        corrected = step(remedy)
        again = corrected if isinstance(corrected, list) else arguments
        until(lambda: succeeds_now(again), pause=0.2)  # a node takes a moment to report a change

    return Trouble(look, follow)


def run_ours(fleet, remedy, having=""):
    """Runs the one command of `kubectl vfio` in the remedy that has this word."""
    (chosen,) = [each for each in quoted(remedy, "kubectl vfio") if having in " ".join(each)]
    return succeeds(fleet, *chosen)


def run_kubectl(fleet, remedy, verb):
    """Runs the remedy's `kubectl VERB`, with the node's name for NODE, and returns its output."""
    (arguments,) = quoted(remedy.replace("NODE", NODE), f"kubectl {verb}")
    return fleet.plane.kubectl(verb, *arguments)


def run_in_pod(rig, text):
    """Runs the node's command that the text quotes, with or without its `kubectl exec`."""
    (arguments,) = re.findall(rf"`(?:{EXEC} -c \w+ -- )?vfio-device-plugin ([^`]*)`", text)
    return command(rig, *shlex.split(arguments))
