"""Follows USB serial devices, which may come back from an unplugging under another name."""

from collections.abc import Sequence
from operator import attrgetter
from os.path import realpath

from serial.tools import list_ports
from serial.tools.list_ports_common import ListPortInfo

_model_and_serial = attrgetter("vid", "pid", "serial_number")


class UsbFollower:
    """Remembers which USB device each wanted name led to when it was last opened."""

    def __init__(self) -> None:
        self._seen: dict[str, ListPortInfo] = {}

    def locate(self, wanted: str) -> str | None:
        """Return where wanted's device is now; None if another's device has taken its name."""
        if "://" in wanted or not self._seen:
            return wanted
        ports = list_ports.comports()
        if found := self._find(wanted, ports):
            return found
        taken = {self._find(other, ports) for other in list(self._seen)}
        return None if taken & {wanted, realpath(wanted)} else wanted

    def _find(self, wanted: str, ports: Sequence[ListPortInfo]) -> str | None:
        seen = self._seen.get(wanted)
        if not seen:
            return None
        alike = [port for port in ports if _model_and_serial(port) == _model_and_serial(seen)]
        # Cheap adapters have no serial number, or all the same one. Only the socket tells them
        # apart, and a stranger must not be sent our frames.
        if len(seen.serial_number or "") <= 4:
            alike = [port for port in alike if port.location == seen.location]
        alike.sort(key=lambda port: _interface(port) != _interface(seen))
        return alike[0].device if alike else None

    def remember(self, wanted: str, path: str) -> None:
        if "://" not in path:
            for port in list_ports.comports():
                if port.vid is not None and port.device in (path, realpath(path)):
                    self._seen[wanted] = port


def _interface(port: ListPortInfo) -> str:
    """Tell apart the several ports of one device."""
    return (port.location or "").partition(":")[2]
