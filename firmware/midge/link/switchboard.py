"""The parent's end of many UDP links that share one socket.

Everything is allocated at start-up, one link for each child. A stranger gets no
answer and leaves nothing behind. A replayed datagram neither disturbs a
session nor moves it to another address.
"""

from midge.compat import TYPE_CHECKING, Any, Buffer, Callable, const
from midge.link.crypto import Hmac
from midge.link.sealed import (
    CHALLENGE,
    KNOCK,
    NONCE_BYTES,
    TAG_BYTES,
    SealedLink,
    derive,
    is_signed,
    sign,
)

if TYPE_CHECKING:
    from typing import TypeAlias

    Address: TypeAlias = Any  # Each network stack has its own form, which is only handed back.

_SESSION_BYTES = const(5)
_NAME_AT = const(33)


class Line(SealedLink):
    def __init__(
        self, name: bytes, key: str, sendto: "Callable[[Buffer, Address], object]", frames: int
    ) -> None:
        super().__init__(name, key, self._send_to_child, frames)
        self.name = name
        self.address: Address = None
        self.keys: list[tuple[bytes, Hmac]] = [(self.secret, self.handshake)]  # the newest first
        self._sendto = sendto

    def accept_also(self, key: str) -> None:
        """Let the child in with an earlier key too, while it is being given the new one."""
        assert self.name
        self.keys.append(derive(self.name, key))

    def _send_to_child(self, datagram: Buffer) -> None:
        if self.address is not None:
            self._sendto(datagram, self.address)


class Switchboard:
    """`attach` is given each child's link, to tick and to serve.

    `on_refused` is told the name and address in a knock with a wrong key or an unknown name.
    """

    def __init__(
        self,
        keys: dict[str, str],
        sendto: "Callable[[Buffer, Address], object]",
        attach: Callable[[SealedLink], None],
        on_refused: "Callable[[bytes, Address], None]",
        frames: int = 8,
    ) -> None:
        self._sendto = sendto
        self._on_refused = on_refused
        self._by_session: dict[bytes, Line] = {}
        self.lines: dict[bytes, Line] = {}
        for name, key in keys.items():
            line = self.lines[name.encode()] = Line(name.encode(), key, sendto, frames)
            attach(line)

    def receive(self, datagram: bytes, address: "Address", now: int) -> None:
        """Take one datagram from the network."""
        line = self._by_session.get(datagram[:_SESSION_BYTES])
        if line:
            newest = line.newest
            frame = line.unseal(datagram)
            if frame:
                if line.newest > newest:
                    line.address = address
                line.receive(frame, now)
        elif len(datagram) > _NAME_AT + TAG_BYTES and datagram[0] == KNOCK:
            self._knocked(datagram, address)

    def _knocked(self, knock: bytes, address: "Address") -> None:
        name = knock[_NAME_AT:-TAG_BYTES]
        line = self.lines.get(name)
        fitting = [key for key in line.keys if is_signed(key[1], knock)] if line else None
        if not (line and fitting):
            self._on_refused(name, address)
            return
        secret, handshake = fitting[0]
        nonces = knock[1 : 1 + NONCE_BYTES] + line.nonce
        if knock[1:_NAME_AT] == nonces:  # The knock answers our challenge, so it is no recording.
            self._by_session.pop(line.session, None)
            line.secret = secret
            try:
                line.start_session(nonces, False)
                self._by_session[line.session] = line
            except MemoryError:  # A child that hears its parent never knocks again, so fall silent.
                line.session = b""
                raise
        else:
            self._sendto(sign(handshake, bytes((CHALLENGE,)) + nonces), address)
