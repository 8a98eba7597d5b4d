"""Owners, requests and what the gate knows, on the host of `hosts`."""

from msgspec.structs import replace

from deviceplugin.core.handoff import gatefacts
from deviceplugin.core.handoff.gatefacts import Request
from deviceplugin.core.handoff.holders import HolderScan
from deviceplugin.core.handoff.ownership import OwnerFacts
from deviceplugin.core.offers import pools
from deviceplugin.core.pods.owners import Admission, OpenGrant
from deviceplugin.core.pods.scans import Assignment, Cgroup, PodScan, Presence
from deviceplugin.core.selection.resources import Config, GrantSettings, Guard, Interface
from tests.decisions import hosts
from tests.decisions.hosts import (
    GPU,
    HOST,
    NAME,
    config,
)

POPULATED, EMPTY, MISSING = Presence.POPULATED, Presence.EMPTY, Presence.MISSING
NOW = 1000


def owner(pod, *given, was_empty=False, ran=False, boot="boot", at=NOW, **fields):
    usual = {
        "admission": Admission(boot, at, f"/{pod}", was_empty, ran),
        "settings": {NAME: GrantSettings()},
    }
    return hosts.owner(pod, *given, **usual | fields)


def seen(checkpoint=None, **presences):
    presences = dict.fromkeys(["old", "new", "other"], POPULATED) | presences
    cgroups = {pod: Cgroup(presence, f"/{pod}") for pod, presence in presences.items()}
    return PodScan(cgroups, checkpoint, "boot", NOW)


OLD, NEW = owner("old", GPU), owner("new", GPU)
GRANTED = OpenGrant(NAME, GrantSettings(Interface.GROUP), "10de:2236")
NOTHING = {"config": Config(), "pools": {}}


def asks(*starting, pod="new", others=(), **fields):
    return Request(dict.fromkeys(starting, NAME), pod, dict.fromkeys(others, NAME), **fields)


def facts(
    *owners,
    gone=(),
    pods=None,
    waiting=(),
    unreadable=None,
    processes=(),
    settings=(),
    guard=Guard.FULL,
    **fields,
):
    configured = config(guard=guard, **dict(settings))
    usual = gatefacts.GateFacts(
        OwnerFacts(owners, frozenset(gone), pods or seen(), waiting, unreadable),
        configured,
        pools.assign(HOST, configured, {}, frozenset()),
        withheld={},
        inventory=HOST,
        current=HOST,
        scan=HolderScan(0, HOST, dict(processes)),
    )
    return replace(usual, **fields)


def assigned(pod, *ids, resource=NAME, nodes=()):
    return Assignment(pod, resource, frozenset(ids), frozenset(nodes))
