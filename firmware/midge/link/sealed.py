"""A link in datagrams that are encrypted, authenticated and accepted only once.

Both ends know the child's key. Each contributes a nonce to every set of
session keys, so nothing recorded from an earlier session opens in a later one.
caller.py and switchboard.py are the two halves of the exchange of nonces.
"""

import os
from struct import pack_into, unpack_from

from midge.compat import Buffer, Callable, const
from midge.kernels import copy
from midge.link.crypto import Hmac, cbc, hkdf, same
from midge.link.link import FRAME_BYTES, Link

KNOCK = 0xC1  # It has the child's nonce, the parent's nonce or zeros, the child's name and a tag.
CHALLENGE = 0xC2  # It has the child's nonce, the parent's nonce and a tag.
SEALED = 0xC3  # It has a session id, a counter, an IV, the ciphertext and a tag.
NONCE_BYTES = TAG_BYTES = 16

_BLOCK = const(16)
_COUNTER_AT = const(5)
_IV_AT = const(9)
_CIPHERTEXT_AT = const(25)
_REORDER = const(29)  # A datagram is still accepted after this many have overtaken it.
_COUNTER_MAX = const(0x3FFFFFFF)
_KEY_CHARACTERS = const(16)


def sign(mac: Hmac, body: bytes) -> bytes:
    return body + mac.sign(body)[:TAG_BYTES]


def is_signed(mac: Hmac, datagram: bytes) -> bool:
    view = memoryview(datagram)
    return same(memoryview(mac.sign(view[:-TAG_BYTES]))[:TAG_BYTES], view[-TAG_BYTES:])


def derive(name: bytes, key: str) -> tuple[bytes, Hmac]:
    """Return the secret that session keys come from, and the key of the handshake."""
    if len(key) < _KEY_CHARACTERS:
        raise ValueError("the UDP key of %s needs 16 characters or more" % name.decode())
    secret = hkdf(key.encode(), b"midge link 1", name, 32)
    return secret, Hmac(hkdf(secret, b"", b"handshake", 32))


class SealedLink(Link):
    datagrams_refused = 0  # These were forged, damaged or replayed.

    def __init__(
        self,
        name: bytes,
        key: str,
        send: Callable[[Buffer], None],
        frames: int,
        frame_bytes: int = FRAME_BYTES,
    ) -> None:
        super().__init__(self._seal, frame_bytes, frames)
        self.send_datagram = send
        self.secret, self.handshake = derive(name, key)
        self.nonce = os.urandom(NONCE_BYTES)  # This is our nonce for the next session.
        self.session = b""  # Each datagram of the session starts with these bytes.

    def start_session(self, nonces: bytes, child: bool) -> None:
        keys = hkdf(self.secret, nonces, b"session", 100)
        up, down = (keys[:16], Hmac(keys[16:48])), (keys[48:64], Hmac(keys[64:96]))
        ours, theirs = (up, down) if child else (down, up)
        ciphers = cbc(ours[0], True), ours[1], cbc(theirs[0], False), theirs[1]
        session, self.nonce = bytes((SEALED,)) + keys[96:], os.urandom(NONCE_BYTES)
        self._encrypt, self._our_mac, self._decrypt, self._their_mac = ciphers
        self.session = session
        self._counter = self.newest = 0
        self._seen = 1  # Bit n stands for the counter that is n before the newest.

    def _seal(self, frame: bytes) -> None:
        # Out of counters, this end falls silent, and the child then asks for new keys.
        if self.session and self._counter < _COUNTER_MAX:
            self._counter += 1
            datagram = self._lay_out(frame)
            body = datagram[_IV_AT:-TAG_BYTES]
            copy(body, 0, self._encrypt(body), 0, len(body))
            self._send_signed(datagram)

    def _lay_out(self, frame: bytes) -> memoryview:
        """Build the datagram in one piece, as each copy costs a board a search of its heap."""
        datagram = bytearray(_CIPHERTEXT_AT + (len(frame) // _BLOCK + 1) * _BLOCK + TAG_BYTES)
        pack_into("<5sI", datagram, 0, self.session, self._counter)
        copy(datagram, _IV_AT, os.urandom(_BLOCK), 0, _BLOCK)
        copy(datagram, _CIPHERTEXT_AT, frame, 0, len(frame))
        _pad(datagram, _BLOCK - len(frame) % _BLOCK)
        return memoryview(datagram)

    def _send_signed(self, datagram: memoryview) -> None:
        tag = self._our_mac.sign(datagram[:-TAG_BYTES])
        copy(datagram, len(datagram) - TAG_BYTES, tag, 0, TAG_BYTES)
        self.send_datagram(datagram)

    def unseal(self, datagram: bytes) -> bytes | None:
        """Return the frame in a datagram that is authentic and was not seen before."""
        size = len(datagram) - _CIPHERTEXT_AT - TAG_BYTES
        is_whole = 0 < size <= FRAME_BYTES + _BLOCK and not size % _BLOCK
        if self.session and is_whole and self._admit(datagram):
            padded = self._decrypt(memoryview(datagram)[_IV_AT:-TAG_BYTES])
            return padded[_BLOCK : -padded[-1]]
        self.datagrams_refused += 1
        return None

    def _admit(self, datagram: bytes) -> bool:
        age = self.newest - unpack_from("<I", datagram, _COUNTER_AT)[0]
        is_fresh = age < 0 or (age < _REORDER and not self._seen >> age & 1)
        if not (is_fresh and is_signed(self._their_mac, datagram)):
            return False
        if age < 0:
            kept = max(0, _REORDER + age)
            self._seen = (self._seen & ((1 << kept) - 1)) << _REORDER - kept
            self.newest -= age
        self._seen |= 1 << max(age, 0)
        return True


def _pad(datagram: bytearray, count: int) -> None:
    for at in range(-TAG_BYTES - count, -TAG_BYTES):
        datagram[at] = count
