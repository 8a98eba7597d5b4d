"""Each erase, failed or not, becomes an Event on the Node.

Tenants may be able to read those, so it leaves out whose data it was and who asked. The log's line
and the history have the whole receipt.
"""

from collections.abc import Callable
from contextlib import aclosing

from deviceplugin.cluster import sending
from deviceplugin.cluster.sending import KubernetesEvent
from deviceplugin.core import names
from deviceplugin.core.state.history import ERASE, Entry
from deviceplugin.doctor import describe
from deviceplugin.kube.client import ApiClient
from deviceplugin.node.node import Node
from deviceplugin.node.reports import receipts


async def send_events(node: Node, api: ApiClient, worked: Callable[[], None]) -> None:
    """Runs until an Event cannot be sent. It calls `worked` whenever one has been."""
    name = node.settings.node_name
    async with aclosing(receipts.follow(node.settings.store, node.events.history, "events")) as new:
        async for entry in new:
            await sending.send(api, name, _event(entry, name))
            worked()


def _event(entry: Entry, node_name: str) -> KubernetesEvent:
    receipt = describe.receipt(entry)
    message = (
        f"{entry.device} (serial {receipt['serial']}, model {receipt['model'] or 'not told'}), "
        f"by {receipt['method'] or 'no method'}, from {receipt['began']} to {receipt['ended']}: "
        f"{describe.result_in_words(receipt)}"
    )
    reason, kind = ("DriveErased", "Normal") if entry.event == ERASE else ("EraseFailed", "Warning")
    key = "erase-" + names.digest(f"{entry.device} {entry.since}".encode())
    return KubernetesEvent(sending.node_reference(node_name), reason, message, kind, key)
