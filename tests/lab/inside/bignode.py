"""The real `serve` for a node "big" of 300 simulated devices. The last is on NUMA node 7."""

import os
import sys

from deviceplugin.sim.rig import COMMAND
from tests.sim.rig import Rig

rig = Rig()
for index in range(300):
    rig.host.add(f"{index:04x}:01:00.0", "1234:11e8", group=index, numa=7 if index == 299 else 0)
rig.configure("resources: [{name: example.com/edu, selectors: [{id: '1234:11e8'}], api: dra}]")
options = "--node-name=big", "--kubeconfig=/root/.kube/config"
os.execve(sys.executable, [*COMMAND, "serve", *options], rig.environment)
