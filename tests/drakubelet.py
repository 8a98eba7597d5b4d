"""Kubelet's side of DRA."""

import grpc

from deviceplugin.api import dra_pb2, pluginregistration_pb2, rpc
from deviceplugin.sim.rig import until
from tests.support import cdi_specs

REGISTRATION = pluginregistration_pb2.DESCRIPTOR.services_by_name["Registration"]
SERVICE = dra_pb2.DESCRIPTOR.services_by_name["DRAPlugin"]


class Driver:
    """A registered driver, found as the plugin watcher finds it."""

    def __init__(self, rig):
        self._rig = rig
        self.info = until(self._register)

    def _register(self):
        for path in self._rig.kubelet.directory.glob("plugins_registry/*.sock"):
            with grpc.insecure_channel(f"unix:{path}", rpc.CHANNEL_OPTIONS) as channel:
                try:
                    info = rpc.call(
                        channel, REGISTRATION, "GetInfo", pluginregistration_pb2.InfoRequest(), 5
                    )
                except grpc.RpcError:
                    return None
                status = pluginregistration_pb2.RegistrationStatus(plugin_registered=True)
                rpc.call(channel, REGISTRATION, "NotifyRegistrationStatus", status, 5)
                return info
        return None

    def channel(self):
        return grpc.insecure_channel(f"unix:{self.info.endpoint}", rpc.CHANNEL_OPTIONS)

    def call(self, method, names, timeout=45, namespace="default"):
        claims = [{"namespace": namespace, "name": name, "uid": f"uid-{name}"} for name in names]
        request = getattr(dra_pb2, f"{method}Request")(claims=claims)
        with self.channel() as channel:
            answers = rpc.call(channel, SERVICE, method, request, timeout).claims
        assert set(answers) == {claim["uid"] for claim in claims}
        return [answers[claim["uid"]] for claim in claims]

    def prepare(self, name, timeout=45, namespace="default"):
        return self.call("NodePrepareResources", [name], timeout, namespace)[0]

    def unprepare(self, name):
        return self.call("NodeUnprepareResources", [name])[0].error

    def variables(self, prepared, *requests):
        """Those of a container that uses these requests, or with none, the whole claim."""
        edits = [each for request in requests or [None] for each in self.edits(prepared, request)]
        return dict(variable.split("=") for each in edits for variable in each["env"])

    def edits(self, prepared, request=None):
        """What the runtime would put into the container, for each device."""
        assert not prepared.error
        specs = cdi_specs(self._rig.host)
        known = {
            f"{s['kind']}={d['name']}": d["containerEdits"] for s in specs for d in s["devices"]
        }
        devices = (d for d in prepared.devices if request in (None, *d.request_names))
        return [known[name] for device in devices for name in device.cdi_device_ids]
