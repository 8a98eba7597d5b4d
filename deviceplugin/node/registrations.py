"""Which names are registered with kubelet, and whether it is our fault that one is not.

Each name that we are trying to register has a clock. The health check fails once a clock has run
for too long, so a failure that is kubelet's sets the clock back.
"""

import time

STUCK_SECONDS = 20
"""A name is stuck after this long, which is more than the deadline of one call of Register."""


class Registrations:
    """The state of each registration. A name is that of a resource, or of the DRA driver."""

    def __init__(self) -> None:
        self.accepted: set[str] = set()
        self._trying_since: dict[str, float] = {}

    def trying(self, name: str) -> None:
        """Notes that the name is not registered, and starts its clock unless that is running."""
        self.accepted.discard(name)
        self._trying_since.setdefault(name, time.monotonic())

    def waiting_for_kubelet(self, name: str) -> None:
        """Sets the name's clock back, after a failure that no restart of ours would mend."""
        # Kubelet may have accepted the name while the caller was still looking for the cause.
        if name in self._trying_since:
            self._trying_since[name] = time.monotonic()

    def succeeded(self, name: str) -> None:
        """Notes that kubelet has accepted the name."""
        self._trying_since.pop(name, None)
        self.accepted.add(name)

    def withdrawn(self, name: str) -> None:
        """Notes that we no longer want the name registered."""
        self._trying_since.pop(name, None)
        self.accepted.discard(name)

    def stuck(self) -> list[str]:
        """The names that we have long failed to register, though kubelet is there."""
        limit = time.monotonic() - STUCK_SECONDS
        trying_since = self._trying_since.copy()  # the health check asks from another thread
        return sorted(name for name, since in trying_since.items() if since < limit)
