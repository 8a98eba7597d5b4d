"""The resources that are being imported from other plugins.

Each source adds selectors to a `Draft`, one at a time. The draft passes each through the real
configuration parser, so the file always loads. What it cannot take becomes a note for the user.
"""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from deviceplugin.config.errors import ConfigError
from deviceplugin.core import reasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.names import variable
from deviceplugin.core.selection.selectors import Selector
from deviceplugin.importers import entrylist
from deviceplugin.importers.today import NamesToday
from deviceplugin.suggestions.choosing import model_selector

_SHADOWED = (
    "it would get nothing, since {first} has the same selector and comes first; "
    "add it by hand, and tell the two apart by `address`, `parent` or `vfIndex`"
)


class Draft:
    """The resources that `init` will write, and what it has to tell the user about them."""

    def __init__(self, today: NamesToday) -> None:
        self.today = today
        """The names that this host's devices have now, and are to keep."""
        self.resources: dict[str, dict[str, Any]] = {}
        """Each resource as the file will have it, by its name."""
        self.nodes: dict[str, Sequence[str]] = {}
        """The nodes that have a resource, by its name, where its source says that not all do."""
        self.judged: set[str] = set()
        """The names that their own plugin's file has decided on, whether or not they are taken."""
        self.notes: list[str] = []
        """What the user should know. The notes also go to the top of the file."""
        self.to_stop: list[str] = []
        """What has to happen to other plugins before ours serves their names."""
        self._comments: dict[str, list[str]] = {}
        """The lines that go above each resource, by its name."""
        self._name_by_selector: dict[object, str] = {}
        """The resource that has each selector. Another with the same one would get nothing."""
        self._name_by_variable: dict[str, str] = {}
        """The resource that has each environment variable. Different names can give the same."""

    def left_out(self, what: str, why: str) -> None:
        """Notes that something of another plugin's is not carried over."""
        self.notes.append(f"not carried over: {what}: {why}")

    def left_out_as_invalid(self, name: str, error: ConfigError) -> None:
        """Notes that the parser has refused a resource."""
        self.left_out(name, entrylist.problems(error))

    def note_configured(self, name: str) -> None:
        self.notes.append(f"{name} is configured already, and stays as it is")

    def add(self, name: str, selector: Mapping[str, Any]) -> bool:
        """Adds a selector to a resource, which may be new. Returns whether the resource has it.

        The selector is left out, with a note, if the result would be invalid or if another resource
        has the same selector.
        """
        selectors = self.resources.get(name, {}).get("selectors", [])
        if selector in selectors:
            return True
        try:
            # Selectors are compared in their parsed form, in which the spelling does not matter.
            parsed = frozenset(parse_selector(name, selector).items())
            if first := self._name_by_selector.get(parsed):
                if first != name:
                    self.left_out(name, _SHADOWED.format(first=first))
                return first == name
            entry = {"name": name, "selectors": [*selectors, dict(selector)]}
            self._check(entry)
        except ConfigError as error:
            self.left_out_as_invalid(name, error)
            return False
        self.resources[name] = entry
        self._name_by_selector[parsed] = name
        return True

    def _check(self, entry: dict[str, Any]) -> None:
        """Raises ConfigError if the draft cannot have this resource. Otherwise notes its variable.

        To keep a long import quick, the entry is parsed only together with the one resource that it
        could clash with: that which has the same variable.
        """
        name = entry["name"]
        its_variable = variable("", name)
        first = self._name_by_variable.get(its_variable, name)
        entrylist.parse([entry] if first == name else [self.resources[first], entry])
        self._name_by_variable[its_variable] = first

    def add_model(self, name: str, device: Device, model: str | None) -> None:
        """Has a resource select every device like this one, and lists this one in a comment."""
        if self.add(name, model_selector(device)):
            self._comments.setdefault(name, []).append(f"{device.id}  {model or ''}")

    def comments(self, name: str) -> tuple[str, ...]:
        return tuple(self._comments.get(name, ()))


def next_steps(to_stop: Iterable[str], file: str, *, as_values: bool) -> list[str]:
    """What the user has to do once the resources are in `file`, in the safe order.

    Before we serve, KubeVirt has to know of our mdevs, and it and the other plugins have to have
    let go of our names.
    """
    quoted = shlex.quote(file)
    if as_values:
        start = (
            f"run `helm upgrade --install vfio CHART -n kube-system -f {quoted} "
            "--reset-then-reuse-values --wait`"
        )
        example = "run `kubectl vfio kubevirt --vm RESOURCE --disk IMAGE`"
    else:
        start = reasons.run(f"serve --config {quoted}")
        example = reasons.run(f"kubevirt --config {quoted} --vm RESOURCE --disk IMAGE")
    permit = f"kubectl vfio kubevirt --permit --config {quoted}"
    return [
        f"with KubeVirt, run `{permit}` to apply the patch that permits the names",
        *dict.fromkeys(to_stop),
        start,
        f"for a first VM, {example} (or --pod RESOURCE)",
    ]


def profiles_first(devices: Iterable[Device]) -> list[Device]:
    """The devices, with the VFs that have a vGPU profile first.

    Such a VF has its card's IDs, so a resource for whole cards would take it if that came earlier.
    """
    return sorted(devices, key=lambda device: not device.vgpu_type)


def parse_selector(name: str, selector: Mapping[str, Any]) -> Selector:
    """A resource's selector as the configuration parser reads it. Raises ConfigError."""
    config = entrylist.parse([{"name": name, "selectors": [dict(selector)]}])
    return config.resources[0].selectors[0]
