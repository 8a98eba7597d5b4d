"""A stand-in for Fabric Manager, which `libnvfm.c` talks to. It can refuse, hang and restart.

It needs only the standard library, so the lab can run it too: manager.py SOCKET GPUS
"""

import functools
import socketserver
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

NOT_SUPPORTED, NOT_ACTIVE, VERSION_MISMATCH, IN_USE, STARTING, LINK_FAILED = -3, -4, -6, -7, -8, -10
CRASH, HANG = 100, 101
"""These two are not Fabric Manager's. They make the library itself crash, or never return."""


@functools.cache
def library():
    """The bytes of the stand-in library."""
    with tempfile.NamedTemporaryFile() as built:
        source = Path(__file__).with_name("libnvfm.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-o", built.name, source], check=True)
        return Path(built.name).read_bytes()


def fixed_partitions(gpus):
    """The module IDs of each partition, by its ID: the whole board, its halves, and so on."""
    found, size = [], gpus
    while size:
        found += [tuple(range(first, first + size)) for first in range(1, gpus + 1, size)]
        size //= 2
    return dict(enumerate(found))


class FabricManager:
    def __init__(self, socket, gpus=8):
        self.socket = Path(socket)
        self.partitions = fixed_partitions(gpus)
        self.addresses = {}
        """The PCI address of each module, which only older boards tell."""
        self.active = set()
        self.changes = []
        """Each change that was made, as the verb and the partition's ID."""
        self.lists = 0
        self.answers = {}
        """For a verb, the result that it gets in place of being carried out."""
        self.newest_connection = 2
        self.before_change = lambda verb, partition: None
        self.lock = threading.Lock()
        """A test takes this to make it slow."""
        self._server = None

    def start(self):
        """Starts it, with no partition active, as after a restart."""
        self.stop()
        self.active = set()
        self.resume()

    def resume(self):
        """Listens again, with the partitions as they were."""
        self.socket.parent.mkdir(parents=True, exist_ok=True)
        self._server = socketserver.ThreadingUnixStreamServer(str(self.socket), None)
        self._server.daemon_threads = True
        self._server.finish_request = self._converse
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None
        self.socket.unlink(missing_ok=True)

    def _converse(self, connection, _):
        with suppress(OSError), connection.makefile("rw") as stream:
            while line := stream.readline():
                verb, argument = line.split()
                with self.lock:
                    answer = self.answers.get(verb)
                    if answer is None:
                        answer = getattr(self, f"_{verb}")(int(argument))
                print(answer, file=stream, flush=True)

    def _connect(self, version):
        return VERSION_MISMATCH if version > self.newest_connection else 0

    def _list(self, _):
        self.lists += 1
        words = [0, len(self.partitions)]
        for partition, modules in self.partitions.items():
            words += partition, int(partition in self.active), len(modules)
            for module in modules:
                words += module, self.addresses.get(module, "-")
        return " ".join(map(str, words))

    def _activate(self, partition):
        linked = {module for each in self.active for module in self.partitions.get(each, ())}
        if linked.intersection(self.partitions[partition]):
            return IN_USE
        return self._change("activate", partition, self.active | {partition})

    def _deactivate(self, partition):
        if partition not in self.active:
            return NOT_ACTIVE
        return self._change("deactivate", partition, self.active - {partition})

    def _change(self, verb, partition, active):
        self.before_change(verb, partition)
        self.active = active
        self.changes.append((verb, partition))
        return 0


if __name__ == "__main__":
    manager = FabricManager(sys.argv[1], int(sys.argv[2]))
    manager.before_change = functools.partial(print, flush=True)
    manager.start()
    print("ready", flush=True)
    threading.Event().wait()
