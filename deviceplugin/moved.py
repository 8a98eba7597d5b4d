"""Keeps the Python names of earlier releases working."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "deviceplugin.config.drafts": "deviceplugin.report.drafts",
    "deviceplugin.config.foreign": "deviceplugin.report.foreign",
    "deviceplugin.config.imports": "deviceplugin.report.imports",
    "deviceplugin.core.kubevirt": "deviceplugin.report.kubevirt",
    "deviceplugin.host.archive": "deviceplugin.report.archive",
    "deviceplugin.core.faults:Observation": "HardwareChange",
    "deviceplugin.core.nodestate:NodeState.standing": "status",
    "deviceplugin.node.oneshot:picture": "node_state",
}


def keep_old_modules() -> None:
    sys.meta_path.append(_Importer())


def keep_old_names(module: str) -> None:
    for old, new in MOVED.items():
        if old.startswith(f"{module}:"):
            class_name, _, name = old.partition(":")[2].rpartition(".")
            home = getattr(sys.modules[module], class_name) if class_name else sys.modules[module]
            setattr(home, name, getattr(home, new))


class _Importer:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
