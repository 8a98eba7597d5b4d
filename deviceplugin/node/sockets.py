"""The gRPC servers of both front ends, each on a Unix socket in one of kubelet's directories."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

import grpc

from deviceplugin.api import rpc
from deviceplugin.host.io import files
from deviceplugin.host.io.failures import CannotLook
from deviceplugin.host.io.threads import in_thread, in_thread_once


class CannotListen(Exception):
    """The socket cannot be made, as in a directory that is missing or read-only."""


@contextmanager
def grpc_kept_running() -> Iterator[grpc.aio.Server]:
    """Keeps an idle server, so that grpcio stays up while the real ones come and go.

    With its last server, grpcio ends its threads and closes its descriptors. If it cannot get them
    back for the next one, it hangs or aborts the process.
    """
    idle = grpc.aio.server()
    yield idle


@asynccontextmanager
async def serving(path: str, handlers: Sequence[grpc.GenericRpcHandler]) -> AsyncIterator[None]:
    """Serves on a socket at `path` until the block ends, and removes it. Raises CannotListen."""
    server = grpc.aio.server(handlers=handlers)
    try:
        await in_thread(server.add_insecure_port, rpc.address(path))
    except RuntimeError as error:
        raise CannotListen(f"cannot listen on {path}") from error
    try:
        await server.start()
        yield
    finally:
        await server.stop(grace=None)
        with suppress(OSError, CannotLook):  # kubelet, or our next start, clears a dead socket away
            await in_thread_once(files.remove, path)
