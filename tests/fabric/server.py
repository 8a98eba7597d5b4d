"""A simulated server with one board of GPUs, and the steps of its pods on both APIs."""

from contextlib import ExitStack

import grpc

from deviceplugin.core.selection.resources import Fabric
from deviceplugin.sim.rig import COMMAND, until
from tests.apiserver import ApiServer
from tests.drakubelet import Driver
from tests.fabric.manager import FabricManager, library
from tests.support import config, resource

NAME, H100 = "nvidia.com/H100", "10de:2330"
MODULES = {
    f"0000:{bus:02x}:00.0": module
    for bus, module in zip(range(0x11, 0x19), (2, 4, 1, 3, 7, 5, 6, 8), strict=True)
}
"""As on a real board, the module IDs are not in the order of the addresses."""
WHOLE_BOARD = 0


class GpuServer(ExitStack):
    def __init__(self, rig, command=COMMAND):
        super().__init__()
        self.rig, self.host, self.command = rig, rig.host, command
        for group, address in enumerate(MODULES, start=1):
            self.host.add(address, H100, group=group, under=[f"00:{group:02x}.0"])
        self.host.reboot()
        self.library = self.host.root / Fabric().library.lstrip("/")
        self.install_library(self.library)
        self.manager = FabricManager(self.host.root / Fabric().socket.lstrip("/"))
        self.manager.start()
        self.callback(self.manager.stop)
        self.api = ApiServer(rig.directory)
        self.callback(self.api.close)
        self.is_dra = False

    def install_library(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(library())

    def gpus(self, partition):
        return sorted(a for a, m in MODULES.items() if m in self.manager.partitions[partition])

    def configure(self, *others, **settings):
        settings = {"fabric": {"modules": MODULES}, **settings}
        settings.setdefault("api", "dra" if self.is_dra else "device-plugin")
        self.rig.configure(config(resource(NAME, {"id": H100}, **settings), *others))

    def edit(self, *others, **settings):
        """Configures, and waits until the running `serve` has applied that."""
        applied = self.rig.log.count("applying the edited")
        self.configure(*others, **settings)
        until(lambda: self.rig.log.count("applying the edited") > applied)

    def start(self, api="device-plugin", *others, options=(), **settings):
        self.is_dra = api == "dra"
        self.configure(*others, **settings)
        self.rig.kubelet.start()
        self.serve(*options)

    def serve(self, *options):
        """Starts `serve`, or kills it and starts it again."""
        self.rig.kill()
        self.api.wipe()
        kubeconfig = f"--kubeconfig={self.api.kubeconfig}"
        self.rig.serve(kubeconfig, "--rescan-interval=0.5", *options, command=self.command)
        if self.is_dra:
            self.driver = Driver(self.rig)
        else:
            self.rig.plugin(NAME)

    @property
    def offered(self):
        if self.is_dra:
            return {each["address"]["string"] for each in self.api.devices.values()}
        return {gpu for gpu, is_healthy in self.rig.kubelet.health(NAME).items() if is_healthy}

    def admit(self, pod, gpus):
        """Kubernetes gives the GPUs to a pod, which has yet to come to the gate."""
        if self.is_dra:
            self.api.allocate(pod, gpus, pod)
            self.host.empty_pod(pod)
        else:
            self.rig.kubelet.admit(pod, f"name-of-{pod}", {NAME: gpus})
            self.host.start_pod(pod)

    def refusal(self, pod, gpus, seconds=2):
        """Takes the pod to the gate. Returns why it has not passed in time, or "" if it has."""
        if self.is_dra:
            if not (error := self.driver.prepare(pod, seconds).error):
                self.host.start_pod(pod)
            return error
        try:
            self.rig.plugin(NAME).pre_start(gpus, seconds)
        except grpc.RpcError as error:
            return error.details()
        return ""

    def passes(self, pod, gpus):
        assert self.refusal(pod, gpus, 30) == ""

    def run(self, pod, partition):
        self.admit(pod, self.gpus(partition))
        self.passes(pod, self.gpus(partition))

    def force_delete(self, pod):
        """Kubernetes forgets the pod. Its processes live on."""
        self.rig.kubelet.delete(pod)
        self.api.claims.pop(pod, None)

    def end(self, pod):
        self.force_delete(pod)
        self.host.end_pod(pod)
