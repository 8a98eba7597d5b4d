"""Reads a workload's ResourceClaims: what they ask us for, and whether they can serve it."""

from collections.abc import Iterable, Iterator
from http import HTTPStatus

from msgspec import Struct

from deviceplugin.core.names import DOMAIN
from deviceplugin.fleet.explanation import Want
from deviceplugin.kube.client import ApiClient, ClusterError, Json, segment
from deviceplugin.kube.resource import GROUP_VERSION, claim_path


class Claimed(Struct):
    """What the claims of one workload come to."""

    wants: list[Want] = []
    problems: list[str] = []
    """Why a claim cannot serve the workload."""
    unchecked: list[str] = []
    """The claims that we may not read."""


def entries_of_pod(spec: Json, status: Json) -> list[Json]:
    """A pod's `resourceClaims`, with the names of the claims that were made from templates."""
    statuses = status.get("resourceClaimStatuses") or ()
    generated = {entry["name"]: entry.get("resourceClaimName") for entry in statuses}
    entries = []
    for entry in spec.get("resourceClaims") or ():
        claim_name = entry.get("resourceClaimName") or generated.get(entry["name"])
        entries.append({**entry, "resourceClaimName": claim_name})
    return entries


async def read(
    api: ApiClient, namespace: str, entries: Iterable[Json], pod_uid: str | None
) -> Claimed:
    """Reads the claims in a `resourceClaims`. Where one has yet to be made, its template does."""
    claimed = Claimed()
    for entry in entries:
        if name := entry.get("resourceClaimName"):
            plural = "resourceclaims"
        else:
            name = entry["resourceClaimTemplateName"]
            plural = "resourceclaimtemplates"
        try:
            body = await api.get(claim_path(namespace, name, plural))
        except ClusterError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            claimed.unchecked.append(f"you may not read {plural}/{name}")
            continue
        if not body:
            claimed.problems.append(f"{plural}/{name} does not exist")
            continue
        spec = body["spec"].get("spec", body["spec"])  # a template has the claim's inside its own
        status = body.get("status") or {}
        ours = list(wants_of_claim(spec, is_allocated=bool(status.get("allocation"))))
        claimed.wants += ours
        if problem := _why_claim_is_taken(name, status, pod_uid, is_ours=bool(ours)):
            claimed.problems.append(problem)
    return claimed


async def missing_classes(api: ApiClient, wants: Iterable[Want]) -> frozenset[str]:
    """The DeviceClasses that are wanted and do not exist. Empty if we may not read those."""
    missing = set()
    for name in {want.name for want in wants if want.is_class and not want.is_allocated}:
        try:
            if not await api.get(f"/apis/{GROUP_VERSION}/deviceclasses/{segment(name)}"):
                missing.add(name)
        except ClusterError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
    return frozenset(missing)


def _why_claim_is_taken(
    name: str, status: Json, pod_uid: str | None, *, is_ours: bool
) -> str | None:
    consumers = status.get("reservedFor") or ()
    for consumer in consumers:
        if is_ours and consumer["uid"] != pod_uid and consumer["resource"] == "pods":
            return f"the claim {name} serves one pod at a time, and pod {consumer['name']} has it"
    has_our_status = any(entry["driver"] == DOMAIN for entry in status.get("devices") or ())
    if has_our_status and not consumers:
        return f"the claim {name} is locked until its node has seen its last pod end"
    return None


def wants_of_claim(spec: Json, *, is_allocated: bool) -> Iterator[Want]:
    """The claim's requests for our DeviceClasses. Of alternatives, only the first is counted."""
    devices = spec.get("devices") or {}
    for request in devices.get("requests") or ():
        first, *alternatives = request.get("firstAvailable") or [request["exactly"]]
        if not first["deviceClassName"].endswith(f".{DOMAIN}"):
            continue
        yield Want(
            name=first["deviceClassName"],
            count=first.get("count") or 1,
            is_class=True,
            is_narrowed=bool(alternatives or first.get("selectors") or devices.get("constraints")),
            is_allocated=is_allocated,
        )
