"""Pods of several namespaces, which take turns with one device."""

import itertools

from tests.support import config, refusal, resource

DRIVES, A, B = "example.com/drive", "0000:01:00.0", "0000:02:00.0"
_NUMBERS = itertools.count()


def declare(rig, selector=None, **settings):
    rig.configure(config(resource(DRIVES, selector or {"id": "144d:a808"}, **settings)))


class Tenants:
    def __init__(self, rig, name=DRIVES, device=A):
        self._rig, self._name, self._device = rig, name, device

    def admit(self, namespace, device=None):
        uid = f"uid-{next(_NUMBERS)}"
        self._rig.plugin(self._name)
        self._rig.kubelet.admit(uid, f"{namespace}/{uid}", {self._name: [device or self._device]})
        self._rig.host.start_pod(uid)
        return uid

    def run(self, namespace, device=None):
        uid = self.admit(namespace, device)
        self._rig.plugin(self._name).pre_start([device or self._device])
        return uid

    def end(self, uid):
        self._rig.kubelet.delete(uid)
        self._rig.host.end_pod(uid)

    def visit(self, namespace, device=None):
        self.end(self.run(namespace, device))

    def is_barred(self, namespace):
        """What such a pod is told."""
        uid = self.admit(namespace)
        said = refusal(self._rig.plugin(self._name).pre_start, [self._device], 2)
        self.end(uid)
        return said
