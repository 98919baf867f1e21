"""Reads the frames that an emulated Pico W has sent and received, to time it by its own clock."""

import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

_FILE_HEADER_BYTES = 24
_ETHERNET_BYTES = 14
_IPV4, _TCP, _SYN = b"\x08\x00", 6, 2


@dataclass
class Flow:
    """One direction of a TCP connection, without what was sent twice."""

    start: int  # the sequence number of its first byte
    opened_at: float  # seconds
    data: bytearray = field(default_factory=bytearray)
    arrivals: list[tuple[int, float]] = field(default_factory=list)  # how much of it, and when

    def time_of(self, text: bytes) -> float:
        """Return the board's time, in seconds, at which the end of this text first passed."""
        end = self.data.index(text) + len(text)
        return next(seconds for length, seconds in self.arrivals if length >= end)


def flows(capture: Path) -> dict[tuple[str, str], Flow]:
    """Return the latest connection from each address to each other."""
    found: dict[tuple[str, str], Flow] = {}
    for seconds, frame in _frames(capture.read_bytes()):
        packet = frame[_ETHERNET_BYTES:]
        if frame[12:14] != _IPV4 or packet[9] != _TCP:
            continue
        ends = socket.inet_ntoa(packet[12:16]), socket.inet_ntoa(packet[16:20])
        segment = packet[4 * (packet[0] & 15) : int.from_bytes(packet[2:4])]
        sequence, payload = int.from_bytes(segment[4:8]), segment[4 * (segment[12] >> 4) :]
        flow = found.get(ends)
        if segment[13] & _SYN:
            if not flow or flow.start != sequence + 1:
                found[ends] = Flow(sequence + 1, seconds)
        elif flow:
            offset = (sequence - flow.start) % (1 << 32)
            if offset <= len(flow.data) < offset + len(payload):
                flow.data[offset:] = payload
                flow.arrivals.append((len(flow.data), seconds))
    return found


def _frames(file: bytes) -> Iterator[tuple[float, bytes]]:
    at = _FILE_HEADER_BYTES
    while at + 16 <= len(file):
        seconds, microseconds, size = struct.unpack_from("<III", file, at)
        at += 16 + size
        if at <= len(file):  # The emulator may be writing the last one.
            yield seconds + microseconds / 1e6, file[at - size : at]
