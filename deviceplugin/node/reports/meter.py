"""What is counted. This one counts nothing; the metrics front end has one that does."""

from contextlib import AbstractContextManager, nullcontext


class Meter:
    def handoff(self, resource: str, waited: float | None, refused: bool) -> None:
        """A pod has left the gate. `waited` is None if it met no holder."""

    def registered(self, resource: str) -> None:
        """Kubelet has accepted a registration."""

    def timing(self, resource: str, method: str) -> AbstractContextManager[None]:
        """Wraps a call from kubelet."""
        return nullcontext()
