"""A link on a serial line that it may share with print(), boot noise and the REPL.

A frame holds no CR, LF, ESC or Ctrl-A to Ctrl-F, and ends with Ctrl-U, which
clears a REPL's line. So Ctrl-C and mpremote keep working, and no payload can
run as code. Whatever arrives between frames is the console's text.
"""

# ruff: noqa: RUF046 (in viper, int() is the cast from a Python value to a machine word)

from midge.compat import TYPE_CHECKING, Any, Callable, const, micropython, ptr8
from midge.link.link import Link

if TYPE_CHECKING:
    from typing import Any as object  # Viper has no other annotation for a Python value.

_START = const(b"\x1e")
_END = const(b"\x15")
_ESCAPE = const(0x1F)  # An unsafe byte is sent as this one, and then itself plus 0x40.
_IS_UNSAFE = bytes(byte in b"\x1f\x1e\x15\x1b\r\n\x01\x02\x03\x04\x05\x06" for byte in range(32))
_OVERHEAD = const(12)  # A frame has 11 bytes besides its data, and one counts for the delimiters.
_FRAME_BYTES = const(512)


@micropython.viper
def _escape(frame: object, line: object) -> int:
    """Return a frame's length on the line. Unless line is empty, write it between its ends."""
    source, is_unsafe = ptr8(frame), ptr8(_IS_UNSAFE)
    size = int(len(frame))
    length = size + 2
    if not int(len(line)):
        for at in range(size):
            if source[at] < 32:
                length += is_unsafe[source[at]]
        return length
    target = ptr8(line)
    length = 1
    for at in range(size):
        byte = source[at]
        if byte < 32 and is_unsafe[byte]:
            target[length] = _ESCAPE
            length += 1
            byte += 0x40
        target[length] = byte
        length += 1
    return length + 1


@micropython.viper
def _unescape(frame: object) -> int:
    """Undo the escapes in place, and return the new length."""
    data = ptr8(frame)
    length = flip = 0
    for at in range(int(len(frame))):
        byte = data[at]
        if byte == _ESCAPE:
            flip = 0x40
        else:
            data[length] = byte ^ flip
            length += 1
            flip = 0
    return length


class SerialLink(Link):
    """`write` must take all that it is given, or drop it.

    `ring` is the size of an input buffer that overflows silently, as the
    ESP32's does. A full window then fits in it, even with every byte escaped.
    """

    trusted = True
    slack_ms = 100  # A flash erase, or a host's scheduler, delays an answer by this much.

    def __init__(
        self,
        write: Callable[[Any], object],
        baud: int = 115200,
        on_text: Callable[[bytes], None] | None = None,
        ring: int = 0,
        frame_bytes: int = _FRAME_BYTES,
    ) -> None:
        # A frame takes at most 50 ms, so that a window is sent well before it is given up.
        frame_bytes = min(baud // 200, ring // 4 - _OVERHEAD if ring else baud, frame_bytes)
        super().__init__(
            self._send_escaped, max(16, min(frame_bytes, _FRAME_BYTES)), 2 if ring else 4
        )
        self._write = write
        self._on_text = on_text
        self._partial = b""

    def _send_escaped(self, frame: bytes) -> None:
        line = bytearray(_escape(frame, b""))
        _escape(frame, line)
        line[0], line[-1] = _START[0], _END[0]
        self._write(line)

    def feed(self, data: bytes | memoryview, now: int) -> None:
        """Take bytes from the line, in pieces of any size."""
        pieces = (self._partial + data).split(_END)
        pieces.reverse()
        while len(pieces) > 1:
            self.receive(self._frame_in(pieces.pop()), now)
        self._partial = pieces[0] and self._without_text(pieces[0])

    def _frame_in(self, piece: bytes) -> bytes:
        start = piece.rfind(_START)
        if start:
            end = max(piece.find(_START), piece.rfind(b"\n") + 1)
            self._text(piece, end)
        frame = memoryview(bytearray(piece))[start + 1 :]
        return bytes(frame[: _unescape(frame)])

    def _without_text(self, rest: bytes) -> bytes:
        # No frame holds a line feed or is this long.
        lines = rest.rfind(b"\n") + 1
        if len(rest) - lines > 2 * (_FRAME_BYTES + _OVERHEAD):
            lines = rest.rfind(_START) if _START in rest[-_FRAME_BYTES:] else len(rest)
        self._text(rest, lines)
        return rest[lines:]

    def _text(self, data: bytes, end: int) -> None:
        if end and self._on_text:
            self._on_text(data[:end])
