"""Serves a running guest: copies its output, and carries out its requests through QEMU's monitor.

A request is one line on the guest's control port. `guest/bin/lab-qemu` sends those that change the
hardware, and reads one line back: `ok`, or what went wrong. `guest/run` sends `exit STATUS` when
the script has ended.
"""

import json
import re
import select
import socket
import sys
import time
from collections.abc import Mapping
from io import RawIOBase
from pathlib import Path

TIMED_OUT = 124
GUEST_FAILED = 125
"""These two exit statuses are those that timeout(1) uses for a timeout and its own failure."""

AER_ERRORS = {"fatal": "DLP", "nonfatal": "COMP_ABORT"}
"""QEMU's name for one PCIe error of each severity."""
PCI_MODELS = "edu", "pci-testdev", "ich9-intel-hda", "pcie-pci-bridge"
"""The PCI devices that can be plugged into the spare slot."""
USB_MODELS = {"usb-ccid": {}, "usb-kbd": {}, "usb-storage": {"drive": "stick"}}
"""The USB devices that can be plugged in, each with the further properties that it needs."""
KERNEL_FAILURE = re.compile(rb"(soft lockup|Kernel panic).*")
_CONSOLE_POLL_SECONDS = 1


def serve(sockets: Mapping[str, socket.socket], console: Path, deadline: float) -> int:
    """Serves the guest until its script ends. Returns that script's status, or one of ours.

    `sockets` has our end of each of `machine.CHANNELS`.
    """
    monitor = sockets["qmp"].makefile("rwb", buffering=0)
    control = sockets["control"].makefile("rwb", buffering=0)
    _qmp(monitor, "qmp_capabilities")  # QEMU accepts no other command before this one
    while (seconds_left := deadline - time.monotonic()) > 0:
        if failure := KERNEL_FAILURE.search(console.read_bytes()):
            message = failure[0].decode(errors="replace")
            print(f"lab: the guest's kernel says: {message}", file=sys.stderr)
            return GUEST_FAILED
        timeout = min(seconds_left, _CONSOLE_POLL_SECONDS)
        ready, _, _ = select.select([sockets["output"], sockets["control"]], [], [], timeout)
        # Output comes first, so that an `exit` does not cut it short.
        if sockets["output"] in ready:
            output = sockets["output"].recv(65536)
            if not output:  # QEMU has gone
                return GUEST_FAILED
            sys.stdout.buffer.write(output)
            sys.stdout.buffer.flush()
        elif sockets["control"] in ready:
            match control.readline().decode().split():
                case []:  # QEMU has gone
                    return GUEST_FAILED
                case ["exit", status]:
                    return int(status)
                case request:
                    reply = _change_hardware(monitor, request)
                    control.write(reply.encode() + b"\n")
    return TIMED_OUT


def _change_hardware(monitor: RawIOBase, request: list[str]) -> str:
    """Carries out one request of `lab-qemu`, and returns the reply for it."""
    match request:
        case ["plug", model] if model in PCI_MODELS:
            return _qmp(monitor, "device_add", driver=model, id="hot", bus="spare")
        case ["plug", model, port, serial] if model in USB_MODELS:
            place = {"id": f"usb{port}", "bus": "xhci.0", "port": port, "serial": serial}
            return _qmp(monitor, "device_add", driver=model, **place, **USB_MODELS[model])
        case ["unplug", name]:
            return _qmp(monitor, "device_del", id=name)
        case [severity, name] if severity in AER_ERRORS:
            line = f"pcie_aer_inject_error {name} {AER_ERRORS[severity]}"
            return _qmp(monitor, "human-monitor-command", **{"command-line": line})
        case _:
            return "unknown request"


def _qmp(monitor: RawIOBase, command: str, **arguments: str) -> str:
    """Runs one command of the QEMU Machine Protocol. Returns `ok`, or what went wrong."""
    monitor.write(json.dumps({"execute": command, "arguments": arguments}).encode() + b"\n")
    for line in monitor:
        reply = json.loads(line)
        if "error" in reply:
            return str(reply["error"]["desc"])
        if "return" in reply:
            return "ok"
        # Anything else is a greeting or an event.
    return "QEMU is gone"
