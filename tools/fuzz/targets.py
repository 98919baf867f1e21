"""Each target takes any bytes, and raises only if Midge has a fault. Runs on both interpreters.

SEEDS holds well-formed inputs, from which a fuzzer works outward.
"""

from binascii import crc32
from struct import pack, unpack_from

from midge import Broker as Broker  # It loads the layers in an order that spares a small stack.
from midge import cbor
from midge.clock import Clock
from midge.compat import TYPE_CHECKING
from midge.core.node import Node
from midge.errors import StoreError
from midge.forward.interest import DURABLE
from midge.limits import Limits
from midge.link.link import Channel, Link
from midge.link.serial import SerialLink
from midge.link.switchboard import Switchboard
from midge.mesh.peer import CHANNEL
from midge.store.log import HEADER_BYTES, MAGIC
from midge.store.records import FRAME_BYTES, seal
from tools.flash.nor import BLOCK_BYTES, Noise, NorFlash, nor_medium
from tools.kit.packets import PUBLISH, connect, frame, text
from tools.kit.rig import Rig, Wire

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_SEGMENTS = 20
# Small limits, so that short inputs reach them. The password is "passwd" (RFC 7914).
_LIMITS = {"buffer_bytes": 256, "packet_bytes": 2000, "subscriptions": 24, "window": 2}
_HASH = "pbkdf2-sha256:1:73616c74:55ac046e56e3089fec1691c22544b605f94185216dde0465e68b9d57c20dacbc"
_SETTINGS: "dict[str, Any]" = {
    "limits": _LIMITS,
    "health": False,
    "messaging": True,
    "vpns": [{"name": "v"}],
    "users": [
        {"name": "anonymous", "publish": ["#", "$queue/#"], "subscribe": ["#", "$queue/#", "!no"]},
        {"name": "u", "password": _HASH, "vpn": "v"},
    ],
}


def _steps(data: bytes) -> "Iterator[tuple[int, bytes]]":
    """Read data as steps: a byte that says what to do, a length, and that many bytes."""
    at = 0
    while at + 2 <= len(data):
        end = at + 2 + data[at + 1]
        yield data[at], data[at + 2 : end]
        at = end


def _step(what: int, data: bytes) -> bytes:
    pieces = [data[at : at + 255] for at in range(0, len(data) or 1, 255)]
    return b"".join([bytes((what, len(piece))) + piece for piece in pieces])


def _ignore(*_: object) -> None:
    pass


def _wire(rig: Rig, is_cable: bool, on_packet: "Callable[[int, int, bytes], None]") -> Wire:
    return Wire(rig, on_packet, {"anonymous": True, "admin": is_cable})


def _check_serves(rig: Rig) -> None:
    kinds: list[int] = []
    wire = _wire(rig, True, lambda kind, flags, body: kinds.append(kind))
    wire.connect(b"the fuzzer's own client", False, True)
    wire.subscribe(b"#", 0)
    rig.run_until_idle()
    wire.publish(b"check", b"")
    rig.run_until_idle()
    assert PUBLISH in kinds, "the broker no longer serves"


def mqtt(data: bytes) -> None:
    """Three clients send anything, hang up, and let time pass. The broker must still start."""
    rig = Rig(_SEGMENTS, **_SETTINGS)
    wires: dict[int, Wire] = {}
    for what, piece in _steps(data):
        which = what % 3
        if which not in wires or not wires[which].is_open:
            wires[which] = _wire(rig, which == 2, _ignore)
        wires[which].outgoing += piece
        rig.turn(1000 * (what >> 6))
        if not piece:
            wires[which].hang_up()
    rig.run_until_idle()
    for wire in wires.values():
        wire.hang_up()
    rig.run_until_idle()
    server = rig.broker.server
    assert not (server.clients or server.online), "a connection has leaked"
    assert not rig.node.store.compactor.pinned, "a large message has leaked"
    limits = dict(_LIMITS, subscriptions=100)  # so that there is room for one more
    rig.power_cycle(limits=limits)
    _check_serves(rig)


class _Echo:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def feed(self, data: bytes) -> None:
        self._channel.write(data, len(data))

    def writable(self) -> None:
        pass

    close = writable


def link(data: bytes) -> None:
    """Frames with a right checksum reach a link that is up; the rest is line noise or datagrams."""
    sent: list[bytes] = []
    near = Link(sent.append, 64, 3)
    near.on_channel = _Echo
    near.tick(0)
    nonce = unpack_from("<I", sent[0], 1)[0]
    hello = pack("<BIIHB", 0xF0, 5, nonce, 64, 3)
    near.receive(hello + pack("<I", crc32(hello)), 0)
    assert near.up
    serial = SerialLink(_ignore, on_text=_ignore)
    switchboard = Switchboard({"child": "k" * 16}, _ignore, _ignore, _ignore)
    now = 0
    for what, piece in _steps(data):
        now += what & 0xFC
        if what & 3 == 0:
            near.receive(piece + pack("<I", crc32(piece, 5 + 2 * nonce)), now)
        elif what & 3 == 1:
            near.receive(piece + pack("<I", crc32(piece)), now)
        elif what & 3 == 2:
            serial.feed(piece, now)
        else:
            switchboard.receive(piece, None, now)
        near.tick(now)
        serial.tick(now)
        assert len(near.queue) < 500, "the link's queue has no bound"


class _Neighbour:
    """Stands for a link that is up, and for its peer channel."""

    name = None
    up = True
    number = CHANNEL
    sink: "Any" = None
    on_channel: "Any"

    def __init__(self) -> None:
        self.link = self

    def open(self, *_: object) -> "_Neighbour":
        return self

    def write(self, buffer: object, count: int) -> int:
        return count

    def tick(self, now: int) -> int:
        return 1000

    def is_stalled(self) -> bool:
        return False

    def close(self) -> None:
        self.sink = None


def peer(data: bytes) -> None:
    """A node's parent and its child send any packets. It must go on serving, and start again."""
    parent, child = _Neighbour(), _Neighbour()
    links: dict[str, Any] = {
        "uplink": {"via": [{"type": "link", "link": parent}]},
        "downlinks": [{"type": "link", "link": child}],
    }
    rig = Rig(_SEGMENTS, limits=_LIMITS, health=False, messaging=True, **links)
    rig.broker.subscribe("#", _ignore)
    for what, piece in _steps(data):
        neighbour: Any = child if what & 1 else parent
        if not neighbour.sink:
            if neighbour is parent:
                parent.sink = parent.on_channel(parent)
            else:
                neighbour.on_up(child)
        if piece:
            neighbour.sink.feed(frame(piece[0], piece[1:]))
        else:
            rig.broker.publish("a/b", bytes(what), what >> 1 & 1, bool(what & 4))
        rig.turn(1000 * (what >> 6))
    rig.run_until_idle()
    rig.power_cycle(limits=dict(_LIMITS, subscriptions=100))
    _check_serves(rig)


def codec(data: bytes) -> None:
    """CBOR is refused with ValueError, or else means the same once written again."""
    try:
        value = cbor.loads(data)
    except ValueError:
        return
    once = cbor.dumps(value)
    assert len(cbor.dumps(cbor.loads(once))) == len(once)


def _connect(name: bytes, version: int = 5, login: "tuple[bytes, bytes] | None" = None) -> bytes:
    will = b"a/will", b"gone", 3, b"\x18\0\0\0\1"
    return connect(name, version, False, 2, b"\x11\0\0\0\3\x21\0\2\x22\0\1", will, login)


def _conversation(
    version: int, wanted: bytes, topic: bytes, login: "tuple[bytes, bytes] | None" = None
) -> bytes:
    none = b"\0" * (version == 5)
    extras = b"\x13\x02\0\0\0\2\x23\0\1\x08\0\1r\x26\0\1k\0\1v" * (version == 5)
    steps = [
        (0, _connect(b"r", version, login)),
        (0, frame(0x82, b"\0\1" + b"\2\x0b\7" * (version == 5) + text(wanted) + b"\2")),
        (1, _connect(b"w", version, login)),
        (1, frame(0x31, text(topic) + none + b"direct")),
        (1, frame(0x33, text(topic) + b"\0\1" + extras + bytes(300))),
        (1, frame(0x34, text(topic) + b"\0\2" + none + b"once") + b"\x62\2\0\2"),
        (0, b"\x40\2\0\4\x50\2\0\5\x70\2\0\5\xc0\0"),
        (0, b""),
        (0xC0, _connect(b"r", version, login)),
        (0, frame(0xA2, b"\0\2" + none + text(wanted)) + b"\xe0\0"),
    ]
    return b"".join([_step(*step) for step in steps])


def _visit(is_child: bool) -> bytes:
    def say(*fields: object) -> bytes:
        return b"\xf0" + cbor.dumps(fields)

    def publish(flags: int, stamp: bytes, payload: bytes) -> bytes:
        properties = text(b"\x7f" + text(stamp))[1:]
        return bytes((0x30 | flags,)) + text(b"a/c") + b"\0\1"[: flags & 2] + properties + payload

    terms = [[2000, 256, 250, 32], 2, [[1, 3], []], False]
    hello = [say("hello", 1), say("news", [7], 1000), say("welcome", b"p", terms)]
    packets = [say("join", b"c", 7, terms), say("drained")] if is_child else hello
    packets += [say("sweep", False), say("filter", b"a/\xfd", DURABLE), b"", say("sweep", True)]
    packets += [publish(3, pack("<BIHIIIIHI", 0x40, 7, 9, 0, 7, 5, 0, 9, 0), b"first")]
    packets += [publish(1, b"\1\x80\x81", b""), b"\x40\0\1", b"", b"\x40\0\2\x97"]
    packets += [say("offer", [[b"a/b", 5, 0]]), say("ask", [[b"a/b"]])]
    packets.append(say("fetch" if is_child else "fetched", 1))
    return b"".join([_step(is_child | 6 | 0x40 * (len(each) == 4), each) for each in packets])


_image: list[bytes] = []


def _sound_image() -> bytes:
    if not _image:
        rig = Rig(_SEGMENTS, limits=_LIMITS, health=False)
        wire = Wire(rig)
        wire.connect(b"c", True)
        wire.subscribe(b"a/+", 2)
        for number in range(60):
            payload = Noise(number).take(number * 53 % 400)
            wire.publish(b"a/%d" % (number % 7), payload, number >> 1 & 1, number & 1, number + 1)
            rig.run_until_idle()
        rig.node.flush()
        _image.append(rig.flash.snapshot())
    return _image[0]


def _damaged(data: bytes) -> bytearray:
    """Return the sound image with any bytes overwritten, or any blocks copied."""
    image = bytearray(_sound_image())
    for what, piece in _steps(data):
        block = what % _SEGMENTS * BLOCK_BYTES
        if len(piece) == 1:
            source = piece[0] % _SEGMENTS * BLOCK_BYTES
            image[block : block + BLOCK_BYTES] = image[source : source + BLOCK_BYTES]
        elif piece:
            at = block + (piece[0] << 8 | piece[1]) % (BLOCK_BYTES - len(piece))
            image[at : at + len(piece) - 2] = piece[2:]
    return image


def store(data: bytes) -> None:
    """A damaged store opens and serves."""
    rig = Rig(_SEGMENTS, image=bytes(_damaged(data)), limits=_LIMITS, health=False)
    Wire(rig).connect(b"c", True)
    _check_serves(rig)


def forgery(data: bytes) -> bool:
    """Recovery accepts damage that has right checksums, or refuses it. Return which."""
    image = _damaged(data)
    for start in range(0, len(image), BLOCK_BYTES):
        block = memoryview(image)[start : start + BLOCK_BYTES]
        if bytes(block[:4]) != MAGIC:
            continue
        block[4:8] = pack("<I", crc32(block[8:HEADER_BYTES]))
        at = HEADER_BYTES
        while at + FRAME_BYTES <= BLOCK_BYTES:
            size = block[at] | block[at + 1] << 8
            if not FRAME_BYTES <= size <= BLOCK_BYTES - at:
                break
            seal(block, at, at + size - 4)
            at += size
    try:
        Node.recover(
            Node("fuzz", nor_medium(NorFlash(_SEGMENTS, image=bytes(image))), Clock(), Limits())
        )
    except StoreError:
        return False
    return True


TARGETS: "dict[str, Callable[[bytes], object]]" = {
    "mqtt": mqtt,
    "link": link,
    "peer": peer,
    "cbor": codec,
    "store": store,
    "forgery": forgery,
}
SEEDS = {
    "mqtt": [
        _conversation(4, b"a/#", b"a/b"),
        _conversation(5, b"$smf/a/*", b"a/b", (b"u", b"passwd")),
        _conversation(5, b"$share/g/+/b", b"a/b"),
        _conversation(5, b"$endpoint/q/#", b"$queue/q"),
        _conversation(5, b"$latest/#", b"a/b"),
        _step(2, _connect(b"c") + frame(0x30, text(b"$admin/queues") + b"\0\xa1\x61a\1")),
    ],
    "link": [
        b"".join([_step(0, pack("<BHHH", 0x22, n, n // 2, 1) + b"data" * n) for n in (1, 0, 2, 3)]),
        _step(0xFD, pack("<BIIHB", 0xF1, 9, 0, 64, 3)) + _step(0, pack("<BHHH", 0xF2, 0, 1, 3)),
        _step(2, b"text\n\x1e\xf0\x1fA" + bytes(14) + b"\x15") + _step(3, b"\1" + bytes(60)),
    ],
    "peer": [_visit(False), _visit(True), _visit(False) + _visit(True)],
    "forgery": [_step(block, b"\0\x26\1") + _step(block, b"\0\x50\2") for block in range(3)],
    "cbor": [cbor.dumps({"a": [1, -300, 1.5, None, True], "b": {2: b"xy"}, "c": 1 << 40})],
    "store": [
        _step(0, b"\0\x05\xff") + _step(1, b"\x01\0" + bytes(40)),
        _step(3, b"\1") + _step(2, b"\0\x22\x10\0\x80") + _step(0, b"\x0b"),
    ],
}


def mutations(name: str, count: int) -> "Iterator[bytes]":
    """Yield a target's seeds, and then the same count of changed ones every time."""
    noise, seeds = Noise(count), SEEDS[name]
    yield from seeds
    for _ in range(count):
        data = seeds[noise.below(len(seeds))]
        for _ in range(1 + noise.below(4)):
            at = noise.below(len(data) + 1)
            change = (noise.take(1), bytes((noise.below(4),)))[noise.below(2)]
            data = data[:at] + change + data[at + (1, 1, 1, 0, 2)[noise.below(5)] :]
        yield data
