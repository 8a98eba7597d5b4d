"""A configuration in the making, and its commented text.

Each source adds selectors to a `Draft`, one at a time. The draft passes each through the real
configuration parser, so its text always loads. What it cannot take becomes a note for the user.
"""

import shlex
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from deviceplugin.config import document, schema
from deviceplugin.config.errors import ConfigError
from deviceplugin.core import reasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.names import DOMAIN, printable, variable
from deviceplugin.core.offers import pools
from deviceplugin.core.selection.resources import Config, default_name
from deviceplugin.core.selection.selectors import Selector
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.doctor import remedies
from deviceplugin.doctor.findings import short_list
from deviceplugin.doctor.retentionchecks import lasting_selector, resource_name_for_drive

_HEADER = """\
# {what} for vfio-device-plugin. The first resource that selects a device gets it.
# A pod asks for a resource by its name, which is yours to choose.
# Add `prepare: true` to a resource to have `prepare` bind its devices after each boot.
# With the chart, that also takes `prepare: {{watch: true}}` beside `resources`.
"""

_SAY_WHOSE_DATA = "Say whose the data on it is, with `retainFor: NAMESPACE`."
_SHADOWED = (
    "it would get nothing, since {first} has the same selector and comes first; "
    "add it by hand, and tell the two apart by `address`, `parent` or `vfIndex`"
)


class Draft:
    """The resources that `init` will write, and what it has to tell the user about them."""

    def __init__(self) -> None:
        self.resources: dict[str, dict[str, Any]] = {}
        """Each resource as the file will have it, by its name."""
        self.notes: list[str] = []
        """What the user should know. The notes also go to the top of the file."""
        self.to_stop: list[str] = []
        """What has to happen to other plugins before ours serves their names."""
        self._comments: dict[str, list[str]] = {}
        """The lines that go above each resource, by its name."""
        self._suggestions: list[str] = []
        """The lines of resources for devices that are not bound yet, to be written as comments."""
        self._name_by_selector: dict[object, str] = {}
        """The resource that has each selector. Another with the same one would get nothing."""
        self._name_by_variable: dict[str, str] = {}
        """The resource that has each environment variable. Different names can give the same."""

    def left_out(self, what: str, why: str) -> None:
        """Notes that something of another plugin's is not carried over."""
        self.notes.append(f"not carried over: {what}: {why}")

    def left_out_as_invalid(self, name: str, error: ConfigError) -> None:
        """Notes that the parser has refused a resource."""
        # Each line begins "draft: line N: ", which is about a text that the user never sees.
        problems = (line.split(": ", 2)[-1] for line in str(error).split("\n"))
        self.left_out(name, "; ".join(problems))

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
        _parse([entry] if first == name else [self.resources[first], entry])
        self._name_by_variable[its_variable] = first

    def add_model(self, name: str, device: Device, model: str | None) -> None:
        """Has a resource select every device like this one, and lists this one in a comment."""
        if self.add(name, _model_selector(device)):
            self._comments.setdefault(name, []).append(_listing(device, model))

    def add_host(self, seen: HostFacts) -> None:
        """Adds the host's devices that are bound to VFIO, and suggests others that could be.

        They get the names that `serve` gives with no configuration, so that nothing changes. But
        each drive gets a name of its own, or a VM could come back to another's.
        """
        host = seen.state.inventory
        assigned = pools.assign(host, Config(serve_all=True), previous={}, pinned=frozenset())
        served = {device_id: name for name, pool in assigned.items() for device_id in pool.offers}
        for device in profiles_first(host.devices[device_id] for device_id in served):
            model = seen.models[device.id]
            if device.is_storage:
                self._add_drive(device, model, host)
            else:
                self.add_model(served[device.id], device, device.vgpu_name or model)
        self._suggest_unbound(seen)
        if not served:
            self.notes.append(
                f"no device is bound to VFIO yet: {reasons.run('bind ADDRESS')} first"
            )

    def _add_drive(self, drive: Device, model: str | None, host: Inventory) -> None:
        name = resource_name_for_drive(DOMAIN, drive, host)
        if self.add(name, lasting_selector(drive, host)):
            self._comments[name] = [_listing(drive, model), _SAY_WHOSE_DATA]

    def _suggest_unbound(self, seen: HostFacts) -> None:
        """Suggests resources for the devices that could be bound to VFIO, but are not."""
        host = seen.state.inventory
        by_name: dict[str, list[Device]] = {}
        for device in remedies.candidates(seen):
            name = (
                resource_name_for_drive(DOMAIN, device, host)
                if device.is_storage
                else default_name(device)
            )
            if name and name not in self.resources:
                by_name.setdefault(name, []).append(device)
        for name, devices in by_name.items():
            for device in devices:
                listing = _listing(device, seen.models[device.id])
                self._suggestions.append(f"# {listing} (driver: {device.driver or 'none'})")
            selectors = [lasting_selector(device, host) for device in devices]
            entry = {"name": name, "selectors": selectors, "prepare": True}
            self._suggestions += document.dump([entry]).splitlines()

    def split_shared_groups(self, host: Inventory) -> None:
        """Sets `unit: function` wherever several members of one IOMMU group are selected.

        The other plugins offer each function by itself, and VM specs ask for them that way.
        """
        config = _parse(self.resources.values())
        for group in host.groups.values():
            members = host.present(group.members)
            selecting = [resource for resource in map(config.resource_for, members) if resource]
            if len(selecting) > 1:
                for resource in selecting:
                    self.resources[resource.name]["unit"] = "function"

    def note_changed_names(self, host: Inventory, today: Mapping[str, str]) -> None:
        """Notes each device that would not keep the name that another plugin gives it `today`."""
        config = _parse(self.resources.values())
        ids_by_change: dict[tuple[str, str], list[str]] = {}
        for device in host.present(today):
            resource = config.resource_for(device)
            before = today[device.id]
            after = resource.name if resource and device.can_be_opened else ""
            stays_with_its_plugin = not after and before not in self.resources
            if after != before and not stays_with_its_plugin:
                ids_by_change.setdefault((before, after), []).append(device.id)
        for (before, after), ids in ids_by_change.items():
            outcome = f"would become {after}" if after else "would not be offered"
            self.notes.append(f"check the selectors: {short_list(ids)}, today {before}, {outcome}")

    def render(self, *, as_values: bool) -> str:
        """The text of the file: a configuration, or with `as_values`, the Helm chart's values."""
        text = _HEADER.format(what="Helm values" if as_values else "Configuration")
        text += _comment(list(dict.fromkeys(self.notes)))
        text += "resources:\n" if self.resources else "resources: []  # take out [] to add one\n"
        for name, resource in self.resources.items():
            commented = _comment(self._comments.get(name, [])) + document.dump([resource])
            text += textwrap.indent(commented, "  ")
        if self._suggestions:
            text += (
                "\n  # Not bound yet. Check that the host can spare one before you take it in.\n"
            )
            text += textwrap.indent(_comment(self._suggestions), "  ")
        return text


def next_steps(draft: Draft, file: str, *, as_values: bool) -> list[str]:
    """What the user has to do once the draft is in `file`, in the safe order.

    Before we serve, KubeVirt has to know of our mdevs, and it and the other plugins have to have
    let go of our names.
    """
    config = f"--config {shlex.quote(file)}"
    if as_values:
        start = (
            "in the checkout, run `helm install vfio deploy/helm/vfio-device-plugin "
            f"-n kube-system -f {shlex.quote(file)} --set image.repository=YOUR-IMAGE`"
        )
    else:
        start = reasons.run(f"serve {config}")
    return [
        "with KubeVirt, save its resource by `kubectl get kubevirt -A -o yaml > now.yaml`, "
        f"{reasons.run(f'kubevirt now.yaml {config}')}, and apply the patch that it prints",
        *dict.fromkeys(draft.to_stop),
        start,
        f"for a workload, {reasons.run(f'kubevirt {config} --vm RESOURCE')} (or --pod)",
    ]


def profiles_first(devices: Iterable[Device]) -> list[Device]:
    """The devices, with the VFs that have a vGPU profile first.

    Such a VF has its card's IDs, so a resource for whole cards would take it if that came earlier.
    """
    return sorted(devices, key=lambda device: not device.vgpu_type)


def parse_selector(name: str, selector: Mapping[str, Any]) -> Selector:
    """A resource's selector as the configuration parser reads it. Raises ConfigError."""
    config = _parse([{"name": name, "selectors": [dict(selector)]}])
    return config.resources[0].selectors[0]


def _model_selector(device: Device) -> dict[str, str]:
    """The selector for every device of this one's model, mdev type or vGPU profile."""
    if device.mdev:
        return {"mdevType": device.mdev.name or device.mdev.directory}
    selector = {"id": device.pci_id or ""}
    if device.vgpu_type:
        selector["vgpuType"] = str(device.vgpu_type)
    return selector


def _listing(device: Device, model: str | None) -> str:
    """The line by which a comment lists a device."""
    return f"{device.id}  {model or ''}"


def _comment(lines: list[str]) -> str:
    """The lines as a YAML comment."""
    return "".join(f"# {printable(line)}".rstrip() + "\n" for line in lines)


def _parse(resources: Iterable[Mapping[str, Any]]) -> Config:
    """The configuration that a file with these resources would give. Raises ConfigError."""
    return schema.parse(document.dump({"resources": list(resources)}).encode(), "draft")
