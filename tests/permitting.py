"""A cluster in which to run `kubectl vfio kubevirt`: KubeVirt's resources, and a chart's nodes."""

import copy
from types import SimpleNamespace

import yaml

from deviceplugin.sim.rig import until
from tests.gateway import Gateway
from tests.kubectl import invoke, said
from tests.sim.rig import Rig
from tests.support import config, path_of, resource
from tests.test_kubevirt import definition, permitted_in, theirs
from tests.virtcontroller import VirtController, instance_spec

KUBEVIRT, HCO_BETA, HCO = "kubevirt.io/v1", "hco.kubevirt.io/v1beta1", "hco.kubevirt.io/v1"
FLUX = {"labels": {"kustomize.toolkit.fluxcd.io/name": "infra"}}
OWNED = {"labels": {"app.kubernetes.io/managed-by": "hco-operator"}}
WHOLE_CARD = [
    resource("a.io/gpu", {"id": "10de:2236"}, unit="function", prepare=True),
    resource("a.io/gpu-audio", {"id": "10de:1aef"}, unit="function", prepare=True),
]
_CONFIG_MAP = {"name": "permitting", "namespace": "kube-system"}
"""A ConfigMap of these tests' own, since all tests share the chart's."""


def add_unbound_card(host):
    host.add("01:00.0", group=1, driver="nouveau")
    host.add("01:00.1", "10de:1aef", group=1, driver="snd_hda_intel", pci_class="040300")


def built_in(selector, name, key="pciVendorSelector"):
    """A PCI entry that KubeVirt serves with its own plugin."""
    return {key: selector, "resourceName": name}


def device_names(vm):
    entries = vm["spec"]["template"]["spec"]["domain"]["devices"]["hostDevices"]
    return [entry["deviceName"] for entry in entries]


def merged(body, patch):
    """What a merge patch makes of an object."""
    if not (isinstance(body, dict) and isinstance(patch, dict)):
        return copy.deepcopy(patch)
    return body | {key: merged(body.get(key), value) for key, value in patch.items()}


class Cluster:
    """The fleet with KubeVirt as it is installed: no `permittedHostDevices`, and no gate."""

    def __init__(self, fleet, directory):
        self.fleet, self.plane = fleet, fleet.plane
        self.controller = VirtController(fleet)
        self.values = directory / "values.yaml"
        self._version = KUBEVIRT
        self.set_kubevirt(None)

    def set_kubevirt(self, permitted, settings=None, **more):
        """Replaces the KubeVirt resource. `more` may have its `metadata` and `status`."""
        body = merged(theirs(permitted, settings=settings), more)
        self.remove_kubevirt()
        self.plane.apply(body)

    def remove_kubevirt(self):
        self.plane.api("DELETE", path_of(theirs(None)), also=[404])

    def set_hyperconverged(self, version, permitted, crd=None, **more):
        """Installs a HyperConverged that owns the KubeVirt resource, until the test's end."""
        crd = crd or definition(version)
        self.plane.define(crd)
        self.fleet.callback(self._undefine, crd)
        self.plane.apply(merged(theirs(permitted, version), more))
        self.set_kubevirt(None, metadata=OWNED)
        self._version = version

    def _undefine(self, crd):
        self.plane.api("DELETE", path_of(crd))
        until(lambda: self.plane.http.get(path_of(crd)).status_code == 404, 60, 0.05)

    @property
    def path(self):
        """Where the resource is that has to be patched."""
        return path_of(theirs(None, self._version))

    def stored(self):
        return self.plane.api("GET", self.path)

    def permitted(self):
        return permitted_in(self.stored(), self._version)

    def permitted_names(self):
        lists = (self.permitted() or {}).values()
        return {entry["resourceName"] for entries in lists for entry in entries}

    def running_vm(self, *names, node):
        self.controller.stopped_vm(*names)
        status = {"nodeName": node}
        self.controller.make("VirtualMachineInstance", instance_spec(*names), status=status)

    def write_values(self, *resources):
        """Writes a values file, and returns the flag that names it."""
        self.values.write_text(config(*resources))
        return f"--config={self.values}"

    def install(self, *resources):
        """Changes the ConfigMap as Helm would. The nodes have it only after `deliver`."""
        manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": _CONFIG_MAP}
        self._installed = config(*resources)
        self.plane.apply({**manifest, "data": {"config.yaml": self._installed}})
        self.fleet.callback(self.plane.api, "DELETE", path_of(manifest), also=[404])

    def deliver(self):
        """Passes the ConfigMap on to each node, as kubelet does in its own time."""
        for rig in self.fleet.rigs:
            rig.configure(self._installed)

    def node(self, name, plug=None, labels=None, *, serves_all=False):
        """Starts a node that follows the ConfigMap. `plug` puts the devices into its host."""
        rig = self.fleet.enter_context(Rig(name))
        self.fleet.rigs.append(rig)
        if plug:
            plug(rig.host)
        rig.config_map = "" if serves_all else _CONFIG_MAP["name"]
        if not serves_all:
            rig.configure(self._installed)
        rig.kubelet.start()
        rig.kubeconfig = self.plane.kubeconfig_for(self.fleet.register(name, labels))
        self.fleet.serve(rig)
        return rig

    def run(self, *arguments):
        return invoke(self.fleet, "kubevirt", *arguments)

    def said(self, *arguments):
        return said(self.fleet, "kubevirt", *arguments)

    def printed(self, *arguments):
        """The one document on the standard output of a command that has to succeed."""
        result = self.run(*arguments)
        assert result.exit_code == 0, (result.output, result.exception)
        return yaml.safe_load(result.stdout)

    def allow(self, user, verbs, *rules):
        """Gives a user these rights alone, each as (API group, resource). Returns their flag."""
        name = f"permitting-{user}"
        header = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": name}}
        listed = [{"apiGroups": [g], "resources": [r], "verbs": verbs} for g, r in rules]
        binding = {
            "roleRef": {"kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "User", "name": user}],
        }
        self.plane.apply({**header, "kind": "ClusterRole", "rules": listed})
        self.plane.apply({**header, "kind": "ClusterRoleBinding", **binding})

        def is_in_force():
            group, plural = rules[-1]
            asked = {"group": group, "resource": plural, "verb": verbs[-1]}
            review = {"spec": {"user": user, "resourceAttributes": asked}}
            path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
            return self.plane.api("POST", path, review)["status"]["allowed"]

        until(is_in_force, 60, 0.05)
        return f"--as={user}"

    def with_rival(self, edits):
        """The flag for a way into the cluster on which somebody else is always a moment quicker.

        Just before each of our patches, the next of the list `edits` is taken out and applied.
        """

        def stream(**request):
            if request["method"] == "PATCH" and edits:
                self.plane.merge(self.path, edits.pop(0))
            return self.plane.http.stream(**request)

        plane = SimpleNamespace(http=SimpleNamespace(stream=stream))
        gateway = self.fleet.enter_context(Gateway(plane))
        return f"--kubeconfig={self.plane.kubeconfig_for('admin', gateway.url)}"
