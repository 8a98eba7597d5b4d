"""Makes and removes mediated devices. Their UUIDs say that they are ours, so nothing is noted."""

from collections.abc import Iterator
from functools import partial

from deviceplugin.config.scalars import MAX_VFS
from deviceplugin.host.devices.mdevs import available, types_directory
from deviceplugin.host.devices.sysfs import is_present
from deviceplugin.host.io.paths import MDEV_DEVICES, Paths
from deviceplugin.plans.cards import mdev_uuid
from deviceplugin.provision.writes import ask_card, expect, write


def make(paths: Paths, card: str, parent: str, kind: str) -> Iterator[str]:
    """Makes one more mediated device each time that it is advanced, and yields the UUID.

    It ends when `parent` is full. The room is read anew each time, since a card's types share it.
    `parent` is the card itself or one of its VFs, and `kind` is the type's directory in sysfs.
    """
    for index in range(MAX_VFS):
        uuid = mdev_uuid(parent, kind, index)
        if not ask_card(card, partial(available, paths, parent, kind)):
            return
        if not is_present(paths, uuid):
            write(f"{types_directory(paths, parent)}/{kind}/create", uuid)
            expect(partial(is_present, paths, uuid), f"{uuid} did not appear")
            yield uuid


def remove(paths: Paths, uuid: str) -> None:
    write(paths.host(f"{MDEV_DEVICES}/{uuid}/remove"), "1")
    expect(lambda: not is_present(paths, uuid), f"{uuid} did not go")
