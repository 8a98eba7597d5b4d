"""What is counted. This one counts nothing; the metrics front end has one that does."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Meter:
    def rpc(self, resource: str, method: str, seconds: float, failed: bool) -> None:
        """A call from kubelet has ended."""

    def handoff(self, resource: str, waited: float | None, refused: bool) -> None:
        """A pod has left the gate. `waited` is None if it met no holder."""

    def registered(self, resource: str) -> None:
        """Kubelet has accepted a registration."""

    @contextmanager
    def timing(self, resource: str, method: str) -> Iterator[None]:
        began, failed = time.monotonic(), False
        try:
            yield
        except Exception:
            failed = True
            raise
        finally:
            self.rpc(resource, method, time.monotonic() - began, failed)
