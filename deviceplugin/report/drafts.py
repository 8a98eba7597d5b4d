"""A configuration in the making, and its commented text."""

import shlex
import textwrap
from collections.abc import Mapping
from typing import Any

import yaml

from deviceplugin.config import schema
from deviceplugin.config.errors import ConfigError
from deviceplugin.core import pools, reasons
from deviceplugin.core.devices import Device, Inventory
from deviceplugin.core.names import printable
from deviceplugin.core.resources import Config, default_name
from deviceplugin.report import diagnosis

_HEADER = """\
# {what} for vfio-device-plugin. The first resource that selects a device gets it.
# A pod asks for a resource by its name, which is yours to choose.
# Add `prepare: true` to a resource to have `prepare` bind its devices after each boot.
"""


class _Quoted(str):
    """Helm, unlike us, would read 0300 or 1e04 as a number."""


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


_Dumper.add_representer(
    _Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", str(text), '"')
)


class Draft:
    def __init__(self) -> None:
        self.resources: dict[str, dict[str, Any]] = {}
        self.notes: list[str] = []
        self._comments: dict[str, list[str]] = {}
        self._suggestions: list[str] = []

    def left_out(self, what: str, why: str) -> None:
        self.notes.append(f"not carried over: {what}: {why}")

    def add(self, name: str, selector: Mapping[str, Any]) -> bool:
        """Add it only if the result is still a valid configuration."""
        quoted = {
            k: list(map(_Quoted, v)) if isinstance(v, list) else _Quoted(v)
            for k, v in selector.items()
        }
        selectors = self.resources.get(name, {}).get("selectors", [])
        if quoted in selectors:
            return True
        resources = {
            **self.resources,
            name: {"name": _Quoted(name), "selectors": [*selectors, quoted]},
        }
        try:
            _parse(resources)
        except ConfigError as error:
            self.left_out(name, str(error).split(": ", 2)[-1])
            return False
        self.resources = resources
        return True

    def add_model(self, name: str, device: Device, model: str | None) -> None:
        if self.add(name, _selector(device)):
            self._comments.setdefault(name, []).append(f"{device.id}  {model or ''}")

    def add_host(self, host: Inventory, models: Mapping[str, str | None]) -> None:
        """Under the names that `serve` gives with no configuration, so that nothing changes."""
        for name, pool in pools.assign(host, Config(serve_all=True), {}, frozenset()).items():
            for device_id, offer in pool.offers.items():
                self.add_model(name, offer.device, models[device_id])
        unbound: dict[str, list[Device]] = {}
        for device in diagnosis.candidates(host):
            if (suggested := default_name(device)) and suggested not in self.resources:
                unbound.setdefault(suggested, []).append(device)
        for name, devices in unbound.items():
            selectors = [{"id": _Quoted(d.pci_id), "address": _Quoted(d.id)} for d in devices]
            entry = {"name": _Quoted(name), "selectors": selectors, "prepare": True}
            self._suggestions += [
                *(
                    f"# {d.id}  {models[d.id] or ''} (driver: {d.driver or 'none'})"
                    for d in devices
                ),
                *_text([entry]).splitlines(),
            ]
        if not self.resources:
            self.notes.append(
                f"no device is bound to VFIO yet: {reasons.run('bind ADDRESS')} first"
            )

    def split_shared_groups(self, host: Inventory) -> None:
        """The other plugins offer each function by itself, and VM specs ask for them that way."""
        config = _parse(self.resources)
        for group in host.groups.values():
            members = filter(None, map(host.devices.get, group.members))
            selecting = [resource for resource in map(config.resource_for, members) if resource]
            for resource in selecting if len(selecting) > 1 else ():
                self.resources[resource.name]["unit"] = "function"

    def render(self, *, as_values: bool) -> str:
        text = _HEADER.format(what="Helm values" if as_values else "Configuration")
        text += _comment(self.notes)
        text += "resources:\n" if self.resources else "resources: []  # take out [] to add one\n"
        for name, resource in self.resources.items():
            text += textwrap.indent(
                _comment(self._comments.get(name, [])) + _text([resource]), "  "
            )
        if self._suggestions:
            text += (
                "\n  # Not bound yet. Check that the host can spare one before you take it in.\n"
            )
            text += textwrap.indent(_comment(self._suggestions), "  ")
        return text


def next_step(file: str, *, as_values: bool) -> str:
    quoted = shlex.quote(file)
    start = reasons.run(f"serve --config {quoted}")
    if as_values:
        start = (
            "in the checkout, run `helm install vfio deploy/helm/vfio-device-plugin "
            f"-n kube-system -f {quoted} --set image.repository=YOUR-IMAGE`"
        )
    example = reasons.run(f"kubevirt --config {quoted} --vm RESOURCE")
    return f"{start}; for a workload, {example} (or --pod)"


def _selector(device: Device) -> dict[str, str]:
    if device.mdev:
        return {"mdevType": device.mdev.name or device.mdev.directory}
    profile = {"vgpuType": str(device.vgpu_type)} if device.vgpu_type else {}
    return {"id": device.pci_id or "", **profile}


def _text(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, width=1000)


def _comment(lines: list[str]) -> str:
    return "".join(f"# {printable(line)}".rstrip() + "\n" for line in lines)


def _parse(resources: Mapping[str, Any]) -> Config:
    return schema.parse(_text({"resources": list(resources.values())}).encode(), "draft")
