"""A link on a serial line that it may share with print(), boot noise and the REPL.

A frame holds no CR, LF, ESC or Ctrl-A to Ctrl-F, and ends with Ctrl-U, which
clears a REPL's line. So Ctrl-C and mpremote keep working, and no payload can
run as code. Whatever arrives between frames is the console's text.
"""

from midge.compat import Callable, const
from midge.link.link import Link

_START = const(b"\x1e")
_END = const(b"\x15")
# Each of these bytes is sent as 0x1F and itself plus 0x40. A few replace() calls beat a loop
# on every runtime, and copy nothing when there is nothing to replace.
_ESCAPES = [
    (bytes((byte,)), bytes((0x1F, byte + 0x40)))
    for byte in b"\x1f\x1e\x15\x1b\r\n\x01\x02\x03\x04\x05\x06"
]
_OVERHEAD = const(12)  # A frame has 11 bytes besides its data, and one counts for the delimiters.
_FRAME_BYTES = const(512)


class SerialLink(Link):
    """`write` must take all that it is given, or drop it.

    `ring` is the size of an input buffer that overflows silently, as the
    ESP32's does. A full window then fits in it, even with every byte escaped.
    """

    trusted = True
    slack_ms = 100  # A flash erase, or a host's scheduler, delays an answer by this much.

    def __init__(
        self,
        write: Callable[[bytes], object],
        baud: int = 115200,
        on_text: Callable[[bytes], None] | None = None,
        ring: int = 0,
        frame_bytes: int = _FRAME_BYTES,
    ) -> None:
        # A frame takes at most 50 ms, so that a window is sent well before it is given up.
        frame_bytes = min(baud // 200, ring // 4 - _OVERHEAD if ring else baud, frame_bytes)
        super().__init__(
            self._send_escaped, max(16, min(frame_bytes, _FRAME_BYTES)), 2 if ring else 3
        )
        self._write = write
        self._on_text = on_text
        self._partial = b""

    def _send_escaped(self, frame: bytes) -> None:
        for plain, escaped in _ESCAPES:
            frame = frame.replace(plain, escaped)
        self._write(_START + frame + _END)

    def feed(self, data: bytes | memoryview, now: int) -> None:
        """Take bytes from the line, in pieces of any size."""
        pieces = (self._partial + data).split(_END)
        rest = pieces.pop()
        for piece in pieces:
            self._text(piece, max(piece.find(_START), piece.rfind(b"\n") + 1))
            frame = piece[piece.rfind(_START) + 1 :]
            for plain, escaped in reversed(_ESCAPES):
                frame = frame.replace(escaped, plain)
            self.receive(frame, now)
        # No frame holds a line feed or is this long.
        lines = rest.rfind(b"\n") + 1
        if len(rest) - lines > 2 * (_FRAME_BYTES + _OVERHEAD):
            lines = rest.rfind(_START) if _START in rest[-_FRAME_BYTES:] else len(rest)
        self._text(rest, lines)
        self._partial = rest[lines:]

    def _text(self, data: bytes, end: int) -> None:
        if end and self._on_text:
            self._on_text(data[:end])
