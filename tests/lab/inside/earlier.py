"""earlier.py RESOURCE GROUP: a plugin with no gate, whose ID is a group number as KubeVirt's is."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from deviceplugin.api import deviceplugin_pb2 as api
from deviceplugin.api import rpc

SOCKETS = "/var/lib/kubelet/device-plugins"
resource, group = sys.argv[1:]
endpoint = f"kubevirt-{resource.replace('/', '-')}.sock"


def watch(request, context):
    yield api.ListAndWatchResponse(devices=[{"ID": group, "health": "Healthy"}])
    threading.Event().wait()


def allocate(request, context):
    nodes = "/dev/vfio/vfio", f"/dev/vfio/{group}"
    specs = [{"container_path": node, "host_path": node, "permissions": "rwm"} for node in nodes]
    return api.AllocateResponse(container_responses=[{"devices": specs}])


services = api.DESCRIPTOR.services_by_name
plugin = services["DevicePlugin"]
methods = dict.fromkeys(plugin.methods_by_name, lambda request, context: api.DevicePluginOptions())
methods |= {"ListAndWatch": watch, "Allocate": allocate}
server = grpc.server(ThreadPoolExecutor(), [rpc.handlers(plugin, methods)])
server.add_insecure_port(rpc.address(f"{SOCKETS}/{endpoint}"))
server.start()
with grpc.insecure_channel(rpc.address(f"{SOCKETS}/kubelet.sock"), rpc.CHANNEL_OPTIONS) as channel:
    request = api.RegisterRequest(version="v1beta1", endpoint=endpoint, resource_name=resource)
    rpc.call(channel, services["Registration"], "Register", request, 60)
server.wait_for_termination()
