"""The metrics of the cards that are on demand, or are the host's."""

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric

from deviceplugin.core.names import printable
from deviceplugin.doctor.cardstatus import CardStatus
from deviceplugin.metrics import PREFIX


def collect(cards: Sequence[CardStatus]) -> Iterator[Metric]:
    info = GaugeMetricFamily(
        PREFIX + "card_info",
        "Always 1, for each card that is on demand or is the host's, with what it serves.",
        labels=["address", "pci_id", "state", "resource", "use", "assigned_by", "idle"],
    )
    for card in cards:
        serves = card.resource or "", card.use or ""
        labels = card.id, card.model, card.state, *serves, card.assigned_by, str(card.idle).lower()
        info.add_metric([printable(str(label)) for label in labels], 1)
    yield info

    able = GaugeMetricFamily(
        PREFIX + "on_demand_cards",
        "How many cards could serve a resource with `onDemand`, whatever they serve now.",
        labels=["resource"],
    )
    for name, count in Counter(use.resource for card in cards for use in card.uses).items():
        able.add_metric([name], count)
    yield able
