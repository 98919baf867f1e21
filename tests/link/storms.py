"""Checks that run on both interpreters: `micropython storms.py` runs them all."""

from binascii import unhexlify

import midge.cbor as cbor
from midge.link.crypto import Hmac, cbc, hkdf
from tools.sim.wire import Dice, Pair, Weather


def check_storm(seed, udp):
    """Three channels, both ways, on a carrier that does everything wrong."""
    dice = Dice(seed)
    weather = Weather(0.1, 0.05, 0.1, dice.below(20), dice.below(40), 0 if udp else 115200)
    pair = Pair(weather, udp, seed)
    assert pair.come_up(), seed
    scripts = [(dice.data(1 + dice.below(6000)), dice.data(dice.below(6000))) for _ in range(3)]
    talkers = pair.talk(scripts)
    wanted = [(up, down) for down, up in scripts]
    assert pair.timeline.run(
        120000, lambda: [(bytes(a.heard), bytes(b.heard)) for a, b in talkers] == wanted
    ), seed


def check_published_vectors():
    # RFC 4231, test cases 2 and 6
    assert Hmac(b"Jefe").sign(b"what do ya want for nothing?") == unhexlify(
        "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"
    )
    text = b"Test Using Larger Than Block-Size Key - Hash Key First"
    assert Hmac(b"\xaa" * 131).sign(text) == unhexlify(
        "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54"
    )
    # RFC 5869, test cases 1 and 3
    assert hkdf(b"\x0b" * 22, bytes(range(13)), bytes(range(0xF0, 0xFA)), 42) == unhexlify(
        "3cb25f25faacd57a90434f64d0362f2a2d2d0a90cf1a5a4c5db02d56ecc4c5bf34007208d5b887185865"
    )
    assert hkdf(b"\x0b" * 22, b"", b"", 42) == unhexlify(
        "8da4e775a563c18f715f802a063c5a31b8a11f5c5ee1879ec3454e5f3c738d2d9d201395faa4b61a96c8"
    )
    # NIST SP 800-38A, F.2.1 and F.2.2
    key, iv = unhexlify("2b7e151628aed2a6abf7158809cf4f3c"), bytes(range(16))
    plain = unhexlify("6bc1bee22e409f96e93d7e117393172aae2d8a571e03ac9c9eb76fac45af8e51")
    sealed = unhexlify("7649abac8119b246cee98e9b12e9197d5086cb9b507219ee95db113a917678b2")
    encrypt, decrypt = cbc(key, True), cbc(key, False)
    assert encrypt(cbc(key, False)(iv) + plain) == iv + sealed
    for _ in range(2):  # What went before makes no difference.
        assert decrypt(iv + sealed)[16:] == plain


def check_cbor():
    value = {"a": [1, -1000, 2**40, 2**64 - 1, 1.5, None, True, b"\0", "é", {}, []], 7: False}
    assert cbor.loads(cbor.dumps(value)) == value
    assert cbor.loads(memoryview(unhexlify("a26161016162820203"))) == {"a": 1, "b": [2, 3]}
    for bad in "", "61ff", "5bffffffffffffffff", "9bffffffffffffffff", "a18001", "0000":
        try:
            cbor.loads(unhexlify(bad))
        except ValueError:
            continue
        raise AssertionError(bad)


if __name__ == "__main__":
    check_published_vectors()
    check_cbor()
    for seed in range(10):
        check_storm(seed, udp=seed & 1)
    print("all passed")
