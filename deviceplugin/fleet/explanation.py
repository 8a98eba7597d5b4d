"""What goes into `kubectl vfio why`, a `Workload`, and what comes out, an `Explanation`."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from deviceplugin.fleet.nodereport import CARD_EVENT
from deviceplugin.kubevirt.permits import KubeVirtSettings

MAX_LISTED = 20
"""An explanation lists no more devices than this, and no more stale reports."""


class Want(Struct, frozen=True):
    """Devices that a workload asks for, by a limit or by one request of a claim."""

    name: str
    """The name of a resource, or of a DeviceClass."""
    count: int
    is_class: bool = False
    is_narrowed: bool = False
    """The claim has selectors, constraints or alternatives, which only the scheduler weighs."""
    is_allocated: bool = False
    """The claim has its devices already, so no free ones are needed."""


class VmDetails(Struct, frozen=True):
    """What only a VM or its instance has, and no plain pod."""

    is_bare_instance: bool
    """The user has named an instance that belongs to no VirtualMachine."""
    device_names: tuple[str, ...]
    """The `deviceName` of each of its GPUs and host devices."""
    has_host_devices: bool
    instance_version: str | None
    """The `resourceVersion` of the instance. None if the VM has not been started."""
    refusal: str | None
    """KubeVirt's words for why it could not make the instance's pod."""
    settings: KubeVirtSettings | None
    """KubeVirt's settings. None if they could not be read."""


class Workload(Struct, frozen=True):
    """A pod or a VM: what it asks for, and how far it has come."""

    namespace: str
    name: str
    """The name that the user has given, which for a VM is not its pod's."""
    wants: tuple[Want, ...]
    uid: str = ""
    """The pod's UID. Empty for a VM that has no pod yet."""
    phase: str = "Pending"
    """The pod's phase, or "not started" for a VM that has no instance."""
    node: str | None = None
    """The node that the pod is bound to."""
    candidates: frozenset[str] | None = None
    """The nodes that the nodeSelector allows. None if it has none, or we may not list Nodes."""
    reason: str = ""
    """Kubernetes' code for why the pod has failed, or else for why a container waits."""
    message: str | None = None
    """What Kubernetes or KubeVirt says of the workload."""
    events: Mapping[str, str] = {}
    """The message of the pod's latest Event, for each Event reason."""
    claim_problems: tuple[str, ...] = ()
    """Why a claim cannot serve the workload: it is missing, taken or locked."""
    served_by_others: frozenset[str] = frozenset()
    """The wanted resources that no report has and some Node does. They are another plugin's."""
    missing_classes: frozenset[str] = frozenset()
    """The wanted DeviceClasses that do not exist."""
    vm: VmDetails | None = None
    unchecked: tuple[str, ...] = ()
    """What could not be read about the workload."""

    @property
    def controller_says(self) -> str | None:
        """The controller's latest Event about the pod's card, quoted for an explanation."""
        message = self.events.get(CARD_EVENT)
        return f"the controller says: {message}" if message else None


class WhyVerdict(StrEnum):
    """Whether devices keep the workload from running. The values are shown in JSON."""

    CAUSE = "cause"
    NOT_THE_CAUSE = "not-the-cause"
    UNCHECKED = "unchecked"


class Explanation(Struct, rename="camel"):
    """The answer of `why`, which each check adds to. `-o json` prints it as it is."""

    asks: Mapping[str, int]
    """How many devices the workload asks us for, by resource or DeviceClass."""
    causes: list[str] = []
    """The ways in which devices have been shown to stop the workload."""
    unchecked: list[str] = []
    """What we could not find out, and what may therefore hide a cause."""
    devices: list[str] = []
    """Where devices are short, a line for each one that is not free."""
    remarks: list[str] = []
    """Notes that have no bearing on the verdict."""
    verdict: WhyVerdict = WhyVerdict.CAUSE
