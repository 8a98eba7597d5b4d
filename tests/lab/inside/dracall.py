"""dracall.py METHOD NAMESPACE NAME UID: call the DRA driver as kubelet would."""

import sys

import grpc

from deviceplugin.api import dra_pb2, rpc

method, namespace, name, uid = sys.argv[1:]
request = getattr(dra_pb2, f"{method}Request")(
    claims=[{"namespace": namespace, "name": name, "uid": uid}]
)
with grpc.insecure_channel("unix:/var/lib/kubelet/plugins/vfio.local/dra.sock") as channel:
    response = rpc.call(
        channel, dra_pb2.DESCRIPTOR.services_by_name["DRAPlugin"], method, request, 45
    )
sys.exit(response.claims[uid].error or 0)
