"""A configuration in the making, and its commented text."""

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
from deviceplugin.doctor.findings import some
from deviceplugin.doctor.retentionchecks import lasting_selector, own_name

_HEADER = """\
# {what} for vfio-device-plugin. The first resource that selects a device gets it.
# A pod asks for a resource by its name, which is yours to choose.
# Add `prepare: true` to a resource to have `prepare` bind its devices after each boot.
# With the chart, that also takes `prepare: {{watch: true}}` beside `resources`.
"""


_WHOSE = "Say whose the data on it is, with `retainFor: NAMESPACE`."
_SHADOWED = (
    "it would get nothing, since {first} has the same selector and comes first; "
    "add it by hand, and tell the two apart by `address`, `parent` or `vfIndex`"
)


class Draft:
    def __init__(self) -> None:
        self.resources: dict[str, dict[str, Any]] = {}
        self.notes: list[str] = []
        self._comments: dict[str, list[str]] = {}
        self._suggestions: list[str] = []
        self._first_with: dict[object, str] = {}
        self._by_variable: dict[str, str] = {}
        self.to_stop: list[str] = []
        """What has to happen to other plugins before ours serves their names."""

    def left_out(self, what: str, why: str) -> None:
        self.notes.append(f"not carried over: {what}: {why}")

    def add(self, name: str, selector: Mapping[str, Any]) -> bool:
        """Add it only if the result is valid, and no earlier resource takes all that it selects."""
        selectors = self.resources.get(name, {}).get("selectors", [])
        if selector in selectors:
            return True
        try:
            wanted = parse_selector(name, selector)
            if first := self._first_with.get(key := frozenset(wanted.items())):
                if first != name:
                    self.left_out(name, _SHADOWED.format(first=first))
                return first == name
            entry = {"name": name, "selectors": [*selectors, dict(selector)]}
            self._check(entry)
        except ConfigError as error:
            self.left_out(name, str(error).split(": ", 2)[-1])
            return False
        self.resources[name], self._first_with[key] = entry, name
        return True

    def _check(self, entry: dict[str, Any]) -> None:
        """Beside the one resource that it could clash with, so that a long import stays quick."""
        first = self._by_variable.get(key := variable("", entry["name"]), entry["name"])
        _parse([entry] if first == entry["name"] else [self.resources[first], entry])
        self._by_variable[key] = first

    def add_model(self, name: str, device: Device, model: str | None) -> None:
        if self.add(name, _selector(device)):
            self._comments.setdefault(name, []).append(f"{device.id}  {model or ''}")

    def add_host(self, seen: HostFacts) -> None:
        """Under the names that `serve` gives with no configuration, so that nothing changes.

        But each drive gets a name of its own, or a VM could come back to another's.
        """
        host, models = seen.state.inventory, seen.models
        assigned = pools.assign(host, Config(serve_all=True), {}, frozenset())
        served = {i: name for name, pool in assigned.items() for i in pool.offers}
        for device in profiles_first(host.devices[device_id] for device_id in served):
            if not device.is_storage:
                self.add_model(served[device.id], device, device.vgpu_name or models[device.id])
            elif self.add(name := own_name(DOMAIN, device, host), lasting_selector(device, host)):
                self._comments[name] = [f"{device.id}  {models[device.id] or ''}", _WHOSE]
        unbound: dict[str, list[Device]] = {}
        for device in remedies.candidates(seen):
            suggested = (
                own_name(DOMAIN, device, host) if device.is_storage else default_name(device)
            )
            if suggested and suggested not in self.resources:
                unbound.setdefault(suggested, []).append(device)
        for name, devices in unbound.items():
            selectors = [lasting_selector(device, host) for device in devices]
            entry = {"name": name, "selectors": selectors, "prepare": True}
            self._suggestions += [
                *(
                    f"# {d.id}  {models[d.id] or ''} (driver: {d.driver or 'none'})"
                    for d in devices
                ),
                *document.dump([entry]).splitlines(),
            ]
        if not served:
            self.notes.append(
                f"no device is bound to VFIO yet: {reasons.run('bind ADDRESS')} first"
            )

    def split_shared_groups(self, host: Inventory) -> None:
        """The other plugins offer each function by itself, and VM specs ask for them that way."""
        config = _parse(self.resources.values())
        for group in host.groups.values():
            members = filter(None, map(host.devices.get, group.members))
            selecting = [resource for resource in map(config.resource_for, members) if resource]
            for resource in selecting if len(selecting) > 1 else ():
                self.resources[resource.name]["unit"] = "function"

    def compare(self, host: Inventory, today: Mapping[str, str]) -> None:
        """Note each device that would not keep the name that another plugin gives it today."""
        config, changes = _parse(self.resources.values()), dict[tuple[str, str], list[str]]()
        for device in (host.devices[i] for i in today if i in host.devices):
            resource = config.resource_for(device)
            name = resource.name if resource and device.is_passed else ""
            if name != today[device.id] and (name or today[device.id] in self.resources):
                changes.setdefault((today[device.id], name), []).append(device.id)
        for (before, after), ids in changes.items():
            outcome = f"would become {after}" if after else "would not be offered"
            self.notes.append(f"check the selectors: {some(ids)}, today {before}, {outcome}")

    def render(self, *, as_values: bool) -> str:
        text = _HEADER.format(what="Helm values" if as_values else "Configuration")
        text += _comment(list(dict.fromkeys(self.notes)))
        text += "resources:\n" if self.resources else "resources: []  # take out [] to add one\n"
        for name, resource in self.resources.items():
            text += textwrap.indent(
                _comment(self._comments.get(name, [])) + document.dump([resource]), "  "
            )
        if self._suggestions:
            text += (
                "\n  # Not bound yet. Check that the host can spare one before you take it in.\n"
            )
            text += textwrap.indent(_comment(self._suggestions), "  ")
        return text


def next_steps(draft: Draft, file: str, *, as_values: bool) -> list[str]:
    """In their safe order: KubeVirt has to know of our mdevs, and to have let go of our names."""
    config = f"--config {shlex.quote(file)}"
    start = reasons.run(f"serve {config}")
    if as_values:
        start = (
            "in the checkout, run `helm install vfio deploy/helm/vfio-device-plugin "
            f"-n kube-system -f {shlex.quote(file)} --set image.repository=YOUR-IMAGE`"
        )
    return [
        "with KubeVirt, save its resource by `kubectl get kubevirt -A -o yaml > now.yaml`, "
        f"{reasons.run(f'kubevirt now.yaml {config}')}, and apply the patch that it prints",
        *dict.fromkeys(draft.to_stop),
        start,
        f"for a workload, {reasons.run(f'kubevirt {config} --vm RESOURCE')} (or --pod)",
    ]


def profiles_first(devices: Iterable[Device]) -> list[Device]:
    """A vGPU has its card's IDs, so the resource for whole cards would take it too."""
    return sorted(devices, key=lambda device: not device.vgpu_type)


def parse_selector(name: str, selector: Mapping[str, Any]) -> Selector:
    return _parse([{"name": name, "selectors": [dict(selector)]}]).resources[0].selectors[0]


def _selector(device: Device) -> dict[str, str]:
    if device.mdev:
        return {"mdevType": device.mdev.name or device.mdev.directory}
    profile = {"vgpuType": str(device.vgpu_type)} if device.vgpu_type else {}
    return {"id": device.pci_id or "", **profile}


def _comment(lines: list[str]) -> str:
    return "".join(f"# {printable(line)}".rstrip() + "\n" for line in lines)


def _parse(resources: Iterable[Mapping[str, Any]]) -> Config:
    return schema.parse(document.dump({"resources": list(resources)}).encode(), "draft")
