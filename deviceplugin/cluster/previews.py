"""Answers `kubectl vfio diff` with this node's own planners. Nothing on the node is changed."""

from deviceplugin.config import schema
from deviceplugin.config.errors import ConfigError
from deviceplugin.core.reasons import Refused
from deviceplugin.fleet.nodereport import Preview
from deviceplugin.fleet.requests import Proposal
from deviceplugin.look import facts
from deviceplugin.node.node import Node
from deviceplugin.plans import preview

# A preview goes into the node's report, which has to stay small.
_MAX_LINES = 200
_MAX_LINE_LENGTH = 300
_MAX_ERROR_LENGTH = 2000


def answer(node: Node, proposal: Proposal) -> Preview:
    """What the node would do under the proposal, or why it could not run it."""
    settings = node.settings
    seen = node.observe()
    try:
        everywhere = schema.parse(proposal.config.encode(), "the file", settings.guard)
        config = schema.on_node(everywhere, "the file", settings.node_name, node.live_config.labels)
        if missing := settings.machine.missing_rights(config.guards):
            raise Refused(*missing)
        after = facts.under(settings, config)
    except (ConfigError, Refused, OSError) as error:
        one_line = str(error).replace("\n", "; ")
        return Preview(error=one_line[:_MAX_ERROR_LENGTH])

    prepares = after.scan.preparing if proposal.prepares is None else proposal.prepares
    restores = seen.stored.restores if proposal.restores is None else proposal.restores
    lines = list(preview.differences(node.state, after, prepares=bool(prepares), restores=restores))
    changes = [line[:_MAX_LINE_LENGTH] for line in lines[:_MAX_LINES]]
    if len(lines) > _MAX_LINES:
        changes.append(f"and {len(lines) - _MAX_LINES} more")
    return Preview(tuple(changes))
