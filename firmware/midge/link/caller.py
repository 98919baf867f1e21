"""The child's end of a UDP link. It asks for new keys whenever the parent is silent."""

from midge.compat import Buffer, Callable, const, ticks_diff
from midge.link.link import FRAME_BYTES
from midge.link.sealed import (
    CHALLENGE,
    KNOCK,
    NONCE_BYTES,
    TAG_BYTES,
    SealedLink,
    is_signed,
    sign,
)

_SILENCE_MS = const(1100)  # In this time, two of the link's probes have gone unanswered.
_KNOCK_MS = const(300)


class Caller(SealedLink):
    def __init__(
        self,
        name: bytes,
        key: str,
        send: Callable[[Buffer], None],
        frames: int = 4,
        frame_bytes: int = FRAME_BYTES,
    ) -> None:
        super().__init__(name, key, send, frames, frame_bytes)
        self._own_name = name
        self._knock_at: int | None = None  # The wait for the next knock began at this time.
        self._knock_after = _KNOCK_MS

    def feed(self, datagram: bytes, now: int) -> None:
        """Take one datagram from the network."""
        if datagram.startswith(self.nonce, 1) and datagram[0] == CHALLENGE:
            if self._knock_after == _KNOCK_MS and is_signed(self.handshake, datagram):
                nonces = datagram[1:-TAG_BYTES]
                self._knock(nonces)
                self.start_session(nonces, True)
                self.probed_at = None
                self._knock_at, self._knock_after = now, _SILENCE_MS
            return
        frame = self.unseal(datagram)
        if frame:
            self._knock_at, self._knock_after = now, _SILENCE_MS
            self.receive(frame, now)

    def tick(self, now: int) -> int:
        if self._knock_at is None or ticks_diff(now, self._knock_at) >= self._knock_after:
            self._knock_at, self._knock_after = now, _KNOCK_MS
            self._knock(self.nonce + bytes(NONCE_BYTES))
        return min(super().tick(now), self._knock_after - ticks_diff(now, self._knock_at))

    def _knock(self, nonces: bytes) -> None:
        self.send_datagram(sign(self.handshake, bytes((KNOCK,)) + nonces + self._own_name))
