"""Salted password hashes: PBKDF2 (RFC 8018) with HMAC-SHA256, a round at a time.

A hash is written as pbkdf2-sha256:ROUNDS:SALT:KEY, with the last two in hex.
"""

from midge.compat import Iterator, const
from midge.link.crypto import Hmac, same

SCHEME = "pbkdf2-sha256"
_KEY_BYTES = const(32)


class Password:
    _known = b""  # Once a client has given the right password, this is a quick digest of it.

    def __init__(self, text: str) -> None:
        """Raises ValueError unless text is a hash."""
        scheme, rounds, salt, key = text.split(":")
        self._rounds, self._salt, self._key = int(rounds), bytes.fromhex(salt), bytes.fromhex(key)
        if scheme != SCHEME or self._rounds < 1 or len(self._key) != _KEY_BYTES:
            raise ValueError

    def verify(self, claimed: bytes) -> Iterator[bool | None]:
        """Yield None after each round, and then whether the password is right."""
        hmac = Hmac(claimed)
        block = first = hmac.sign(self._salt + b"\0\0\0\1")
        if self._known:  # Only the first login after a restart is slow.
            yield same(self._known, first)
            return
        key = int.from_bytes(block, "big")
        for _ in range(self._rounds - 1):
            yield None
            block = hmac.sign(block)
            key ^= int.from_bytes(block, "big")
        if same(self._key, key.to_bytes(_KEY_BYTES, "big")):
            self._known = first
        yield self._known == first
