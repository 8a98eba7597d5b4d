"""A real API server with simulated nodes, borrowed from the tests."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from typing import Any

# These modules have no type annotations. An `import` statement would have mypy check them.
fleet_helpers: Any = import_module("tests.fleet")
support: Any = import_module("tests.support")
_controlplane: Any = import_module("tests.controlplane")


@contextmanager
def empty_fleet() -> Iterator[Any]:
    """Starts an API server, installs the chart, and yields a `tests.fleet.Fleet` with no nodes."""
    with closing(_controlplane.ControlPlane()) as plane:
        fleet_helpers.install(plane)
        with fleet_helpers.Fleet(plane) as fleet:
            yield fleet
