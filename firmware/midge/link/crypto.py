"""HMAC-SHA256 (RFC 2104), HKDF (RFC 5869) and AES-CBC, from what stock firmware has."""

from hashlib import sha256

from midge.compat import ON_MICROPYTHON, Any, Buffer, Callable, const

_HASH_BLOCK = const(64)
_AES_BLOCK = const(16)
_CBC = const(2)


class Hmac:
    def __init__(self, key: bytes) -> None:
        if len(key) > _HASH_BLOCK:
            key = sha256(key).digest()
        key += bytes(_HASH_BLOCK - len(key))
        self._inner = bytes(byte ^ 0x36 for byte in key)
        self._outer = bytes(byte ^ 0x5C for byte in key)

    def sign(self, data: Buffer) -> bytes:
        inner, outer = sha256(self._inner), sha256(self._outer)
        inner.update(data)
        outer.update(inner.digest())
        return outer.digest()


def same(secret: Buffer, claimed: Buffer) -> bool:
    """Look at every byte, so that the time taken says nothing about the secret."""
    differences = len(secret) ^ len(claimed)
    for at in range(0 if differences else len(secret)):
        differences |= secret[at] ^ claimed[at]
    return not differences


def hkdf(key: bytes, salt: bytes, info: bytes, count: int) -> bytes:
    expand = Hmac(Hmac(salt).sign(key))
    out = block = b""
    while len(out) < count:
        block = expand.sign(block + info + bytes((len(out) // 32 + 1,)))
        out += block
    return out[:count]


# cbc() returns a cipher whose chain runs on from call to call, as making one takes long. So the
# first block of each message is its IV: a random one when encrypting, and of no use once decrypted.
if ON_MICROPYTHON:
    from cryptolib import aes

    def cbc(key: bytes, encrypts: bool) -> Callable[[Buffer], bytes]:
        cipher: Any = aes(key, _CBC, bytes(_AES_BLOCK))
        return cipher.encrypt if encrypts else cipher.decrypt  # type: ignore[no-any-return]

else:
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    def cbc(key: bytes, encrypts: bool) -> Callable[[Buffer], bytes]:
        cipher = Cipher(algorithms.AES(key), modes.CBC(bytes(_AES_BLOCK)))
        return (cipher.encryptor() if encrypts else cipher.decryptor()).update
