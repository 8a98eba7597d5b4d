"""The remedies for DeviceClasses that do not serve a resource under its own name."""

from deviceplugin.sim.rig import until
from tests.remedies.table import Trouble, doctor, row
from tests.support import config, render, resource

_RESOURCES = [
    resource("a.io/gpu", {"id": "10de:2236"}, api="dra", extendedResource=True),
    resource("a.io/nic", {"id": "8086:1572"}, api="dra", extendedResource=True),
]


@row(
    "doctor.hostchecks._extended_resource_dropped",
    problem="stays Pending",
    remedy="turn on the feature gate DRAExtendedResource, which is on by itself from Kubernetes "
    "1.36, and upgrade the chart again ... run `helm upgrade` with these resources in the chart's "
    "values, which makes their DeviceClasses",
)
def one_class_without_its_name_and_one_missing(rig, api):
    """One row has both, since the plugin reads the classes again only after half a minute."""
    rendered = render({"resources": _RESOURCES})
    classes = {each["metadata"]["name"]: each for each in rendered if each["kind"] == "DeviceClass"}
    stored = {"a-io-gpu.vfio.local": {"spec": {}}}
    answer_others = api.answer

    def answer(method, parts, *rest):
        if "deviceclasses" not in parts:
            return answer_others(method, parts, *rest)
        return (200, stored[parts[-1]]) if parts[-1] in stored else (404, None)

    api.answer = answer
    rig.configure(config(*_RESOURCES))
    rig.kubelet.start()
    rig.serve(f"--kubeconfig={api.kubeconfig}")

    def upgrade_with_the_gate_on(_):
        stored.update(classes)
        until(lambda: "our DeviceClasses have their extended resource names" in rig.log, 60, 0.1)

    return Trouble(doctor(rig), upgrade_with_the_gate_on)
