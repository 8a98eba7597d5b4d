"""standin.py RESOURCE ID HOW [OPTION...]: the real `serve` on this kernel, with a stand-in kubelet.

Opens the granted node, and prints the grant and what the plugin made of that holder.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
from holder import __file__ as holder

from deviceplugin.sim.rig import COMMAND, until
from tests.sim.kubelet import Kubelet

resource, device, how, *options = sys.argv[1:]
directory = Path(tempfile.mkdtemp())
kubelet = Kubelet(directory)
kubelet.start()
serve = subprocess.Popen(
    [*COMMAND, "serve", f"--kubelet-dir={directory}", f"--state-dir={directory}/state", *options],
    stderr=os.open("/run/serve.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND),
)
try:
    until(lambda: (kubelet.health(resource) or {}).get(device), 120)
    plugin = kubelet.plugins[resource]
    (grant,) = kubelet.admit("pod", "pod", {resource: [device]})
    nodes = [spec.host_path for spec in grant.devices]
    for node in nodes:
        os.close(os.open(node, os.O_RDWR))
    own = [node for node in nodes if node not in ("/dev/vfio/vfio", "/dev/iommu")]
    process = subprocess.Popen(
        [sys.executable, holder, how, own[-1 if how == "cdev" else 0]], stdout=subprocess.PIPE
    )
    assert process.stdout.readline() == b"holding\n"
    until(lambda: not plugin.health[device], 60)
    try:
        plugin.pre_start([device], timeout=6)
        refusal = ""
    except grpc.RpcError as error:
        refusal = error.details()
    process.kill()
    plugin.pre_start([device])
    os.close(os.open(own[0], os.O_RDWR))  # EBUSY, had the gate opened too early
    until(lambda: plugin.health[device], 60)
    print(
        json.dumps(
            {
                "nodes": nodes,
                "variables": dict(grant.envs),
                "named": f"PID {process.pid} " in refusal,
            }
        )
    )
finally:
    serve.terminate()
    serve.wait()
    kubelet.stop()
