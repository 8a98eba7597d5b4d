"""Which names kubelet is listening to, and whether it is our fault that it lacks one."""

import time

STUCK_SECONDS = 20
"""Longer than any one attempt at registering."""


class Registrations:
    """A name is that of a resource, or of the DRA driver."""

    def __init__(self) -> None:
        self.accepted: set[str] = set()
        self._trying_since: dict[str, float] = {}

    def trying(self, name: str) -> None:
        """We are not registered. Further attempts do not restart the clock."""
        self.accepted.discard(name)
        self._trying_since.setdefault(name, time.monotonic())

    def waiting_for_kubelet(self, name: str) -> None:
        """The last attempt has failed in a way that no restart of ours would mend."""
        self._trying_since[name] = time.monotonic()

    def succeeded(self, name: str) -> None:
        self._trying_since.pop(name, None)
        self.accepted.add(name)

    def withdrawn(self, name: str) -> None:
        self._trying_since.pop(name, None)
        self.accepted.discard(name)

    def stuck(self) -> list[str]:
        """The names that we have long failed to register, though kubelet is there."""
        limit = time.monotonic() - STUCK_SECONDS
        return sorted(name for name, since in self._trying_since.copy().items() if since < limit)
