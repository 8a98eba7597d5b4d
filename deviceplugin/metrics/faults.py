"""The faults that `doctor` would find of this node's devices, and its cards, for the metrics.

They come from `doctor`'s own checks, so that the two cannot disagree. Those checks read more than
`serve` otherwise does, and a read can hang. So they run in a thread of their own, and a scrape that
has waited long enough for it goes on with the last result.
"""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress

from deviceplugin.core.reasons import Refused
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.doctor import cardstatus, diagnosis
from deviceplugin.doctor.cardstatus import CardStatus
from deviceplugin.doctor.findings import Finding
from deviceplugin.host.io.failures import CannotLook
from deviceplugin.look.observations import Observations
from deviceplugin.look.servedfacts import ServedFacts
from deviceplugin.node.node import Node

_WAIT_SECONDS = 3
"""How long a scrape waits for the checks. Prometheus gives a scrape ten seconds by default."""


class DeviceFaults:
    """Runs `doctor`'s checks for the scrapes. It is made on the event loop, and called off it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._loop = asyncio.get_running_loop()
        self._facts = ServedFacts(node.settings)
        self._latest: Sequence[Finding] = ()
        self.cards: Sequence[CardStatus] = ()
        """The cards on demand, as the last checks have found them."""
        self._starting = threading.Lock()
        self._checker: threading.Thread | None = None

    def find(self) -> Sequence[Finding]:
        """Each fault of each device, as of now if the checks end in time."""
        with self._starting, suppress(RuntimeError):  # which means that no thread is to be had
            if self._node.started and not (self._checker and self._checker.is_alive()):
                checker = threading.Thread(target=self._check, daemon=True)
                checker.start()
                self._checker = checker
        if self._checker:
            self._checker.join(_WAIT_SECONDS)
        return self._latest

    def _check(self) -> None:
        try:
            seen, state = asyncio.run_coroutine_threadsafe(self._observe(), self._loop).result()
        except (CancelledError, RuntimeError):  # `serve` is ending
            return
        with suppress(CannotLook, Refused, OSError):  # the node's own loops tell of these
            host = self._facts.of(seen, state)
            self._latest, self.cards = diagnosis.device_faults(host), cardstatus.of_all(host)

    async def _observe(self) -> tuple[Observations, NodeState]:
        """What the loops have found, which only the event loop may gather."""
        return self._node.observe(), self._node.state
