"""Answers `kubectl vfio diff`, by this node's own planners. It only looks."""

from collections.abc import Mapping

from deviceplugin.config import schema
from deviceplugin.config.errors import ConfigError
from deviceplugin.core.reasons import Refused
from deviceplugin.fleet.nodereport import Preview
from deviceplugin.fleet.requests import Proposal
from deviceplugin.host.io.threads import in_thread
from deviceplugin.look import facts
from deviceplugin.node.node import Node
from deviceplugin.plans import preview

_MAX_LINES = 200


async def answer(
    node: Node, asked: Mapping[str, Proposal], known: Mapping[str, Preview]
) -> dict[str, Preview]:
    return {i: known.get(i) or await in_thread(_foresee, node, each) for i, each in asked.items()}


def _foresee(node: Node, proposal: Proposal) -> Preview:
    settings, seen = node.settings, node.observe()
    try:
        everywhere = schema.parse(proposal.config.encode(), "the file", settings.guard)
        config = schema.on_node(everywhere, "the file", settings.node_name, node.live_config.labels)
        if missing := settings.machine.missing_rights(config.guards):
            raise Refused(*missing)
        after = facts.under(settings, config)
    except (ConfigError, Refused, OSError) as error:
        return Preview(error="; ".join(str(error).split("\n"))[:2000])
    prepares = after.scan.preparing if proposal.prepares is None else proposal.prepares
    restores = seen.stored.restores if proposal.restores is None else proposal.restores
    lines = list(preview.differences(node.state, after, prepares=bool(prepares), restores=restores))
    more = [f"and {len(lines) - _MAX_LINES} more"] * (len(lines) > _MAX_LINES)
    return Preview((*(line[:300] for line in lines[:_MAX_LINES]), *more))
