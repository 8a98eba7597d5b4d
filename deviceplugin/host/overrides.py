"""Reads `driver_override`, which hangs in the kernel while the device's unbind is waiting."""

import subprocess
from collections.abc import Iterable

from deviceplugin.host.paths import PCI_DEVICES, Paths

_TIMEOUT_SECONDS = 2


def read(paths: Paths, addresses: Iterable[str]) -> dict[str, str]:
    """Those that are set. A child reads them, since it can be left behind; a thread cannot."""
    files = [f"{address}/driver_override" for address in addresses]
    if not files:
        return {}
    child = subprocess.Popen(
        ["grep", "--line-buffered", "-sHvx", "-Dskip", "-e(null)", "-e", "", "--", *files],
        cwd=paths.host(PCI_DEVICES),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    try:
        output = child.communicate(timeout=_TIMEOUT_SECONDS)[0]
    except subprocess.TimeoutExpired as expired:
        child.kill()
        output = expired.output or b""
    lines = (
        line.partition("/driver_override:") for line in output.decode(errors="replace").split("\n")
    )
    return {address: driver.strip() for address, _, driver in lines if driver}
