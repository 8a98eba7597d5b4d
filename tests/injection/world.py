"""A simulated node whose files, kubelet and kernel obey an injector."""

import os
import signal
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc

from tests.injection.site.steps import FAIL, KILL, Injector
from tests.kernel import SteppedKernel
from tests.sim.kubelet import Kubelet
from tests.sim.rig import Rig
from tests.support import watching

SITE = Path(__file__).parent / "site"


class SickRig(Rig):
    def __init__(self):
        super().__init__()
        (self.directory / "injector").mkdir()
        self.injector = Injector(self.directory / "injector")
        self.kubelet = _Kubelet(self)
        self.kernel = _Kernel(self)
        self._watchers = ExitStack()
        for table in "1/mountinfo", "1/net/route", "swaps":
            self.host.write(f"proc/{table}", "")

    def __exit__(self, *_):
        self.injector.lift()
        self._watchers.close()
        self.kernel.stop()
        super().__exit__()

    def watch(self, *options):
        return self._watchers.enter_context(watching(self, *options))

    @property
    def environment(self):
        return super().environment | {
            "INJECTOR": self.injector.directory,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.getenv("PYTHONPATH")])),
            "PATH": f"{self.kernel.path}:{os.environ['PATH']}",
        }


class _Kubelet(Kubelet):
    def __init__(self, rig):
        super().__init__(rig.directory / "kubelet")
        self._rig = rig
        self.connections = []
        """Every one there has been, with all the lists that came through it."""
        self.before_listing = lambda context: None

    def _step(self, method, context):
        outcome = self._rig.injector.step("serve", "call", method)
        if outcome == FAIL:
            context.abort(grpc.StatusCode.INTERNAL, "injected")
        if outcome == KILL and (process := self._rig.process):
            process.kill()

    def _register(self, request, context):
        self._step("Register", context)
        return super()._register(request, context)

    def _watch(self, plugin):
        self.connections.append(plugin)
        super()._watch(plugin)

    def _list_pods(self, request, context):
        self.before_listing(context)
        self._step("List", context)
        return super()._list_pods(request, context)

    def _list_allocatable(self, request, context):
        self._step("GetAllocatableResources", context)
        return super()._list_allocatable(request, context)


class _Kernel(SteppedKernel):
    def __init__(self, rig):
        self._injector = rig.injector
        super().__init__(rig, {})

    def _answer(self, connection, address):
        with suppress(OSError):  # the writer has given up
            super()._answer(connection, address)

    def _write(self, file, text):
        path = f"{file.relative_to(self._host.root.parent)} < {text}"
        outcome = self._injector.step("prepare", "call", path)
        if outcome == FAIL:
            return "Input/output error"
        error = super()._write(file, text)
        if outcome == KILL:
            os.kill(self.writer, signal.SIGKILL)
        return error
