"""TLS to one upstream broker, whose certificate and name are always verified.

mbedTLS needs far more stack than is left where a packet is written, and a board would not notice
the overflow. So output waits in a buffer, and is encrypted later in the turn.
"""

import io
import sys

import tls

from midge.board.calendar import set_system_clock
from midge.clock import Clock
from midge.compat import TYPE_CHECKING, Any, Buffer, const, ticks_diff, ticks_ms
from midge.errors import MidgeError
from midge.io.loop import READ, WRITE, Loop
from midge.io.tcp import TcpStream
from midge.kernels import copy

if TYPE_CHECKING:
    from midge.io.tcp import Accept
    from midge.settings import Table

_CONNECT = const(b"\x10")  # Every MQTT connection starts with this byte.
_DER_SEQUENCE = const(0x30)
_OUTPUT_BYTES = const(768)  # With its record's header, this is about one segment on a Pico W.
_STEP_MS = const(20)  # After so long, a handshake stops at its next message to let a turn pass.


class Tls:
    """Is made once, and holds the memory of one connection whether or not there is one."""

    def __init__(self, settings: "Table", arena_bytes: int) -> None:
        self._context = _load_certificates(settings)
        self._wire = _Wire()
        self._buffer = bytearray(_OUTPUT_BYTES)
        self._used = self._sealed = 0  # bytes in the buffer, and of those, in a record on its way
        self._must_skip_byte = False
        self._session: Any = None
        self._arena: Any = _SystemHeap()
        if sys.platform == "rp2":
            from midge.board.tls_arena import Arena

            try:
                self._arena = Arena(arena_bytes)
            except MemoryError:
                text = "TLS needs %d KiB of heap in one piece; make the broker before other things"
                raise MidgeError(text % (arena_bytes >> 10)) from None
        self.begin("-", None, None)

    def learn_date(self, clock: Clock) -> bool:
        """Return whether mbedTLS now has a date to judge certificates by. A computer always has."""
        return sys.platform not in ("rp2", "esp32") or set_system_clock(clock)

    def begin(self, host: str, sock: Any, output: Any) -> None:
        """Prepare for a handshake on a connected socket. output is what guards its writes."""
        self._wire.socket, self._wire.output = sock, output
        self._used = self._sealed = 0
        self._must_skip_byte = True
        if self._session:
            self._session.close()
        self._session = None
        with self._arena:
            self._renew(host)

    def shake_hands(self) -> int:
        """Take one step. Return the events for the next to wait for, or 0 if that was the last.

        OSError or ValueError says why the handshake has failed.
        """
        wire = self._wire
        with self._arena:
            wire.has_run_dry, wire.step_began = False, ticks_ms()
            try:
                # MicroPython shows the end of a handshake only by taking data. write() skips this.
                if self._session.write(_CONNECT):
                    return 0
            except Exception:
                self._session.close()
                self._renew("-")  # mbedTLS has freed its buffers, and nothing else may take them.
                raise
            finally:
                wire.step_began = None
        return READ if wire.has_run_dry else READ | WRITE

    def open_stream(self, loop: Loop, inbox: memoryview, accept: "Accept") -> "TlsStream":
        """Call this once the handshake has ended."""
        return TlsStream(loop, self._wire.socket, self._wire.output, inbox, accept, self)

    def readinto(self, buffer: Buffer) -> int | None:
        count: int | None = self._session.readinto(buffer)
        return count

    def write(self, buffer: Buffer, count: int) -> int:
        start = int(self._must_skip_byte and count > 0)
        end = min(count, start + _OUTPUT_BYTES - self._used)
        self._used = copy(self._buffer, self._used, buffer, start, end)
        if start:
            self._must_skip_byte = False
        return end

    def flush(self) -> bool:
        """Encrypt and send what has been written. Return whether all of it has gone."""
        while self._used:
            # If the socket does not take a whole record, mbedTLS must be given the same again.
            self._sealed = self._sealed or self._used
            if not self._session.write(self._buffer, self._sealed):
                return False
            self._used = copy(self._buffer, 0, self._buffer, self._sealed, self._used)
            self._sealed = 0
        return True

    def _renew(self, host: str) -> None:
        self._session = self._context.wrap_socket(
            self._wire, server_hostname=host, do_handshake_on_connect=False
        )


class TlsStream(TcpStream):
    """Whoever makes it calls tend() in every turn, until that returns False."""

    def __init__(
        self, loop: Loop, sock: Any, output: Any, inbox: memoryview, accept: "Accept", tls: Tls
    ) -> None:
        self._tls = tls
        self._is_open = True
        self._has_more = False
        super().__init__(loop, sock, output, inbox, accept)

    def write(self, buffer: Buffer, count: int) -> int:
        taken = self._tls.write(buffer, count) if self._is_open else count
        if taken != count:
            self._loop.watch(self._socket, self._on_ready, READ | WRITE)
        return taken

    def close(self) -> None:
        self._is_open = False

    def tend(self) -> bool:
        try:
            is_waiting = not self._tls.flush() or self._has_more
        except OSError:
            is_waiting = False
            self._client.close()
        if not self._is_open:
            super().close()
        elif is_waiting:
            self._loop.watch(self._socket, self._on_ready, READ | WRITE)
        return self._is_open

    def _read(self, partial: bytes) -> int | None:
        room = self._inbox[len(partial) :] if partial else self._inbox
        try:
            count = self._tls.readinto(room) if self._is_open else None
        except (OSError, MemoryError):  # Either may have lost what was read before it.
            count = 0
        self._has_more = count == len(room)
        return count


class _SystemHeap:
    """Stands for the arena on a port whose mbedTLS does not allocate from Python's heap."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


class _Wire(io.IOBase):
    """The socket as mbedTLS sees it. None means that it has to try again later."""

    def __init__(self) -> None:
        self.socket: Any = None
        self.output: Any = None
        self.step_began: int | None = None
        self.has_run_dry = False

    def readinto(self, buffer: bytearray) -> int | None:
        if self._is_step_over():
            return None
        count: int | None = self.socket.readinto(buffer)
        self.has_run_dry = count is None
        return count

    def write(self, buffer: bytearray) -> int | None:
        return None if self._is_step_over() else self.output.write(buffer, len(buffer)) or None

    def ioctl(self, request: int, argument: int) -> int:
        """The socket is not closed with the session, which outlasts it."""
        return 0

    def _is_step_over(self) -> bool:
        return self.step_began is not None and ticks_diff(ticks_ms(), self.step_began) > _STEP_MS


def _load_certificates(settings: "Table") -> Any:
    context: Any = tls.SSLContext(tls.PROTOCOL_TLS_CLIENT)
    context.verify_mode = tls.CERT_REQUIRED
    name = "ca_file"
    try:
        for authority in _read_items(settings[name]):
            context.load_verify_locations(authority)
        if "cert_file" in settings:
            name = "key_file" if "key_file" in settings else "cert_file"
            key = _read_items(settings[name])[0]
            name = "cert_file"
            for certificate in _read_items(settings[name]):  # Each one lengthens the chain.
                context.load_cert_chain(certificate, key)
    except (OSError, ValueError) as error:
        raise MidgeError("upstreams: cannot use the %s: %s" % (name, error)) from None
    return context


def _read_items(path: str) -> list[bytes]:
    """Cut a file of DER items apart. PEM, which only later MicroPythons read, stays whole."""
    with open(path, "rb") as file:
        rest = file.read()
    items = []
    while len(rest) > 2 and rest[0] == _DER_SEQUENCE:
        start = 2 + max(0, rest[1] - 0x80)  # A long length says how many bytes it has.
        end = start + (int.from_bytes(rest[2:start], "big") or rest[1])
        items.append(rest[:end])
        rest = rest[end:]
    return items or [rest]
