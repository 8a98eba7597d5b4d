"""What the rows about a node whose reads or writes fail share."""

import grpc

from tests.remedies.pci import GPU
from tests.remedies.table import Trouble
from tests.support import GPUS, admit


def new_pod(rig, step):
    """A trouble that keeps a new pod from starting, until `step(remedy)`."""
    admit(rig, "new", {GPUS: [GPU]})

    def look():
        try:
            rig.plugin(GPUS).pre_start([GPU], 2)
        except grpc.RpcError as error:
            return error.details()
        return "the pod has started"

    def follow(remedy):
        step(remedy)
        rig.plugin(GPUS).pre_start([GPU])

    return Trouble(look, follow)
