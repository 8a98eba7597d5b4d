"""A cluster with cards on demand: real plugins, a real controller and a real scheduler.

Only the hosts are simulated, and kubelet's part, which `DemandNode.sync` plays.
"""

import os
import subprocess
import time
from contextlib import ExitStack

import grpc

from deviceplugin.api import dra_pb2, rpc
from deviceplugin.core.names import device_class
from deviceplugin.dra.describe import device_id
from deviceplugin.sim.rig import COMMAND, until
from tests import ondemand
from tests.drakubelet import SERVICE, Driver
from tests.fleet import PODS, VFIONODES, pod_manifest
from tests.kernel import SteppedKernel
from tests.kubectl import succeeds
from tests.support import free_address, render

CONTROLLER = "vfio-vfio-device-plugin-controller"
CLAIMS = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
ALL_RESOURCES = [*ondemand.nic_resources(), *ondemand.gpu_resources()]


def install_controller(plane):
    """The controller's account, rights and policy, and the DeviceClasses of the tests' cards."""
    values = {"cluster": {"enabled": True}, "prepare": {"watch": True}}
    for manifest in render(values | {"resources": [r | {"api": "dra"} for r in ALL_RESOURCES]}):
        is_controllers = manifest["metadata"]["name"] == CONTROLLER
        if manifest["kind"] == "DeviceClass" or (
            is_controllers and manifest["kind"] != "Deployment"
        ):
            plane.apply(manifest)


def controller_token(plane):
    path = f"/api/v1/namespaces/kube-system/serviceaccounts/{CONTROLLER}/token"
    return plane.api("POST", path, {"spec": {}})["status"]["token"]


class DemandNode:
    """A node with `serve` and `prepare --watch`, and the pods that its kubelet has admitted."""

    def __init__(self, cluster, name, cards, resources, labels=None):
        self.name, self._cluster, self._fleet = name, cluster, cluster.fleet
        self.rig = rig = self._fleet.node(name, 0, resources, labels)
        for table in "1/mountinfo", "1/net/route", "swaps":
            rig.host.write(f"proc/{table}", "")
        self.kernel = SteppedKernel(rig, {})
        cluster.callback(self.kernel.stop)
        self.card_ids = cards
        self.plug_cards()
        self.granted = {}
        """For each pod's UID, its devices by resource."""
        self._claims = {}
        """For each pod's UID, its claims as kubelet names them to the driver."""
        self._allocatable = None
        self.preparer = None
        self.start_preparer()
        cluster.callback(self.kill_preparer)

    def plug_cards(self):
        for card in self.card_ids:
            is_nic = card in (ondemand.NIC, ondemand.OTHER_NIC)
            (ondemand.add_nic if is_nic else ondemand.add_l40s)(self.rig, self.kernel, card)

    def start_preparer(self):
        environment = self.rig.environment | {"PATH": f"{self.kernel.path}:{os.environ['PATH']}"}
        with open(self.rig.directory / "serve.log", "ab") as log:
            command = [*COMMAND, "prepare", "--watch"]
            self.preparer = subprocess.Popen(command, env=environment, stderr=log)

    def kill_preparer(self):
        self.preparer.kill()
        self.preparer.wait()

    def report(self):
        status = self._fleet.status(self.name)
        return status if isinstance(status, dict) else {}

    def cards(self):
        return {card["id"]: card for card in self.report().get("cards", ())}

    def serves(self):
        """What each card serves, by the report."""
        return [card["resource"] for card in self.cards().values()]

    def sync(self, pods):
        """Does what kubelet does: ends deleted pods, admits new ones, and updates the Node."""
        for uid in self.granted.keys() - {pod["metadata"]["uid"] for pod in pods}:
            self.end(uid)
        for pod in pods:
            if pod["spec"].get("nodeName") == self.name and pod["status"]["phase"] == "Pending":
                self._run(pod)
        allocatable = {name: len(ondemand.healthy(self.rig, name)) for name in ondemand.DEVICES}
        if allocatable != self._allocatable:
            self._fleet.allocatable(self.name, allocatable)
            self._allocatable = allocatable

    def end(self, uid):
        del self.granted[uid]
        if claims := self._claims.pop(uid, None):
            self.rig.host.empty_pod(uid)
            self._call_driver("NodeUnprepareResources", claims)
        self.rig.host.end_pod(uid)
        self.rig.kubelet.delete(uid)

    def _run(self, pod):
        uid, name = pod["metadata"]["uid"], pod["metadata"]["name"]
        if uid not in self.granted and not self._admit(pod):
            status = {"phase": "Failed", "reason": "UnexpectedAdmissionError"}
            self._fleet.plane.merge(f"{PODS}/{name}/status", {"status": status})
        elif self._passes_gate(pod):
            self.rig.host.start_pod(uid)
            self._fleet.plane.merge(f"{PODS}/{name}/status", {"status": {"phase": "Running"}})

    def _admit(self, pod):
        uid, wanted = pod["metadata"]["uid"], {}
        taken = {i for devices in self.granted.values() for ids in devices.values() for i in ids}
        try:
            for name, count in pod["spec"]["containers"][0]["resources"].get("limits", {}).items():
                free = [i for i in ondemand.healthy(self.rig, name) if i not in taken]
                if len(free) < int(count):
                    return False
                wanted[name] = self.rig.plugin(name).prefer(int(count), free)
            if wanted:
                self.rig.kubelet.admit(uid, pod["metadata"]["name"], wanted)
        except grpc.RpcError:
            return False
        self.granted[uid] = wanted
        self.rig.host.empty_pod(uid)
        return True

    def _passes_gate(self, pod):
        uid = pod["metadata"]["uid"]
        try:
            for entry in pod["spec"].get("resourceClaims", ()):
                claim = self._fleet.plane.api("GET", f"{CLAIMS}/{entry['resourceClaimName']}")
                named = {key: claim["metadata"][key] for key in ("namespace", "name", "uid")}
                self._claims[uid] = [named]
                if self._call_driver("NodePrepareResources", [named]).claims[named["uid"]].error:
                    return False
                results = claim["status"]["allocation"]["devices"]["results"]
                self.granted[uid] = {"": [device_id(result["device"]) for result in results]}
            for name, device_ids in self.granted[uid].items():
                if name:
                    self.rig.plugin(name).pre_start(device_ids, 3)
        except grpc.RpcError:
            return False
        return True

    def _call_driver(self, method, claims):
        request = getattr(dra_pb2, f"{method}Request")(claims=claims)
        with Driver(self.rig).channel() as channel:
            return rpc.call(channel, SERVICE, method, request, 10)


class DemandCluster(ExitStack):
    """The nodes and the controllers. It needs a running scheduler."""

    def __init__(self, fleet):
        super().__init__()
        self.fleet, self.plane, self.nodes = fleet, fleet.plane, []
        self.log_file = self.plane.directory / f"controller-{time.monotonic()}.log"
        self.log_file.touch()
        install_controller(self.plane)

    def node(self, name, *cards, resources=ALL_RESOURCES, labels=None):
        """Adds a node, and waits until it reports its cards with `prepare --watch` running."""
        self.nodes.append(node := DemandNode(self, name, cards, resources, labels))
        self.until(
            lambda: [card["reason"] for card in node.cards().values()] == [None] * len(cards)
        )
        return node

    def try_card(self, node, card):
        return succeeds(self.fleet, "assign", node.name, card, "--try")

    def controller(self):
        """Starts one. The process has the address of its metrics as `address`."""
        kubeconfig, address = (
            self.plane.kubeconfig_for(controller_token(self.plane)),
            free_address(),
        )
        command = [
            *COMMAND,
            "controller",
            f"--kubeconfig={kubeconfig}",
            f"--metrics-address={address}",
        ]
        with open(self.log_file, "ab") as log:
            process = subprocess.Popen(command, stderr=log)
        process.address = address
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def pods(self):
        return self.plane.api("GET", PODS)["items"]

    def sync(self):
        pods = self.pods()
        for node in self.nodes:
            node.sync(pods)

    def until(self, condition, seconds=60):
        """Waits for the condition, while the nodes' kubelets work."""
        return until(lambda: self.sync() or condition(), seconds, 0.05)

    def add_pod(self, name, resource, count=1, *, by_claim=False, **spec):
        if not by_claim:
            return self.plane.apply(pod_manifest(name, limits={resource: count}, **spec))
        request = {"name": "card", "exactly": {"deviceClassName": device_class(resource)}}
        claim = {"metadata": {"name": name}, "spec": {"devices": {"requests": [request] * count}}}
        self.plane.api("POST", CLAIMS, claim)
        claims = [{"name": "card", "resourceClaimName": name}]
        return self.plane.apply(pod_manifest(name, resourceClaims=claims, **spec))

    def delete_pod(self, name):
        """Deletes a pod, and its claim as the controller manager would."""
        self.plane.api("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")
        self.sync()
        if self.plane.api("GET", f"{CLAIMS}/{name}", also=[404])["kind"] == "ResourceClaim":
            self.plane.merge(f"{CLAIMS}/{name}", {"metadata": {"finalizers": None}})
            self.plane.api("DELETE", f"{CLAIMS}/{name}")

    def phase(self, name):
        return self.plane.api("GET", f"{PODS}/{name}")["status"]["phase"]

    def runs(self, *names):
        """Waits until these pods run."""
        self.until(lambda: all(self.phase(name) == "Running" for name in names))

    def told(self, name):
        """The controller's Events on a pod, oldest first."""
        query = f"fieldSelector=involvedObject.name={name},reason=WaitingForCard"
        events = self.plane.api("GET", f"/api/v1/namespaces/default/events?{query}")["items"]
        events.sort(key=lambda event: int(event["metadata"]["resourceVersion"]))
        return [event["message"] for event in events]

    def is_told(self, name, words):
        self.until(lambda: any(words in message for message in self.told(name)[-1:]))

    def request(self, node, card, **fields):
        """Writes a request into a node's spec as the administrator, and returns its error."""
        request = {"id": os.urandom(4).hex(), "by": "admin", **fields}
        self.plane.merge(f"{VFIONODES}/{node.name}", {"spec": {"assign": {card: None}}})
        self.plane.merge(f"{VFIONODES}/{node.name}", {"spec": {"assign": {card: request}}})

        def answer():
            found = node.report().get("assign", {}).get(card, {})
            return found if found.get("id") == request["id"] else None

        return self.until(answer).get("error")
