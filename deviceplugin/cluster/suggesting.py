"""Answers `kubectl vfio init` from a fresh look at this node. Nothing on the node is changed."""

from msgspec.structs import replace

from deviceplugin.core.reasons import Refused
from deviceplugin.fleet.requests import Inquiry
from deviceplugin.host.io.failures import CannotLook
from deviceplugin.look import facts
from deviceplugin.node.node import Node
from deviceplugin.suggestions import choosing
from deviceplugin.suggestions.entries import NodeSuggestions

# An answer goes into the node's report, which has to stay small.
_MAX_SUGGESTIONS = 256
_MAX_LEFT_OUT = 64


def answer(node: Node, inquiry: Inquiry) -> NodeSuggestions:
    """What this node suggests for the values file."""
    config = node.live_config.config
    try:
        host = facts.under(node.settings, config)
    except (Refused, OSError, CannotLook) as error:
        return NodeSuggestions(error=str(error))
    found = choosing.of_host(host, inquiry.namespace, takes_bound=config.serve_all)

    notes = list(found.notes)
    if more := len(found.suggestions[_MAX_SUGGESTIONS:]):
        if config.serve_all:  # a file without them would withdraw devices that are served
            return NodeSuggestions(
                error="it serves too many drives; run `init` in its plugin's pod"
            )
        notes.append(f"{more} more entries will show once these are configured")
    if more := len(found.left_out[_MAX_LEFT_OUT:]):
        notes.append(f"{more} more devices are left out than are listed here")
    return replace(
        found,
        suggestions=found.suggestions[:_MAX_SUGGESTIONS],
        left_out=found.left_out[:_MAX_LEFT_OUT],
        notes=tuple(notes),
    )
