"""The events that are counted for the metrics."""

from contextlib import AbstractContextManager, nullcontext


class Meter:
    """A meter that counts nothing. The metrics front end has a subclass that does."""

    def handoff(self, resource: str, waited: float | None, refused: bool) -> None:
        """Counts a pod that has left the gate. `waited` is None if it met no holder."""

    def registered(self, resource: str) -> None:
        """Counts a registration that kubelet has accepted."""

    def timing(self, resource: str, method: str) -> AbstractContextManager[None]:
        """A context manager that times one call from kubelet."""
        return nullcontext()
