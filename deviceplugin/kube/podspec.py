"""What a pod's containers ask for together."""

from collections import Counter
from collections.abc import Callable

from deviceplugin.kube.client import Json

CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"
"""A limit whose name begins so asks for devices of the DeviceClass that follows."""


def peak(spec: Json, amounts: Callable[[Json], Counter[str]]) -> Counter[str]:
    """The most that the pod needs at any time, where `amounts` gives what one container needs.

    Containers and sidecars run together, so theirs add up. A plain init container runs beside only
    the sidecars before it, and has ended by the time of the rest.
    """
    running: Counter[str] = Counter()
    most: Counter[str] = Counter()
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy"):
            running += amounts(container)
        else:
            most |= running + amounts(container)  # which keeps the greater of each count
    for container in spec["containers"]:
        running += amounts(container)
    return running | most
