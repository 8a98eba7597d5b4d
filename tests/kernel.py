"""Answers writes to a simulated sysfs as the PCI core would."""

import threading


class Kernel:
    def __init__(self, host, defaults):
        self.refuses = set()
        """Addresses whose probe by a VFIO driver fails."""
        self.writes = []
        self._host = host
        self._defaults = defaults
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def stop(self):
        self._stopped.set()
        self._thread.join()

    def _run(self):
        bus = self._host.root / "sys/bus/pci"
        while not self._stopped.wait(0.002):
            for file in (*bus.glob("drivers/*/unbind"), bus / "drivers_probe"):
                if file.is_file() and (address := file.read_text().strip()):
                    file.write_text("")
                    self.writes.append((file.name, address))
                    self._host.bind(
                        address, self._match(address) if file.name == "drivers_probe" else None
                    )

    def _match(self, address):
        override = (self._host.directory(address) / "driver_override").read_text().strip()
        driver = self._defaults.get(address) if override in ("", "(null)") else override
        return None if address in self.refuses and "vfio" in (driver or "") else driver
