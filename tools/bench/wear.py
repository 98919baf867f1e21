"""Wear: the years that a Pico W's flash lasts under four kinds of traffic

Each life is that of the most worn block, at 100,000 erases, going by a week from a new store.
"""

from collections.abc import Callable, Iterator
from typing import Any

from midge.core.retainer import YIELD_SECONDS
from midge.core.wear import REPLACING, SECONDS_AN_ERASE
from midge.store.mount import default_blocks
from tools.bench import Figure
from tools.kit import packets
from tools.kit.rig import Rig
from tools.sim.mesh import Mesh, Sensor

_BLOCKS = default_blocks(212, 205, 0, 0)
# These are what a Pico W finds at its start, and the RAM that it can lend with 24 clients.
_LIMITS = {"buffer_bytes": 2048, "send_bytes": 256, "window": 8, "topic_aliases": 4}
_SPARE_BYTES = 20 << 10
_WEEK = 7 * 86400
_LEAD = 40  # The most worn block is at most about so many erases ahead of the mean.
_LINKED_SECONDS = 600
_TOPICS = [f"site/greenhouse/temp/{number:03}" for number in range(100)]


def measure() -> Iterator[Figure]:
    lives = {
        "100 retained QoS 0 topics that change each second, not exported": _rationed(_states, []),
        "the same, exported to an uplink that is down": _rationed(_states, ["#"]),
        "ten 200-byte QoS 0 messages a second, uplink down": _rationed(_chatter, ["#"]),
        "100 small QoS 0 messages in a burst each second, uplink up": _linked(100, 5, 0, 1000),
        "ten 64-byte QoS 1 messages a second, uplink up": _linked(1, 64, 1, 100),
    }
    for name, erases_a_week in lives.items():
        yield Figure(name, 100_000 / erases_a_week * 7 / 365, "years", "model", at_least=10)


def _states(second: int) -> bytes:
    value = b"%05d" % (second % 100_000)
    return b"".join(packets.publish(4, topic.encode(), value, 0, True, 0) for topic in _TOPICS)


def _chatter(second: int) -> bytes:
    value = b"%0200d" % second
    return b"".join(
        packets.publish(4, topic.encode(), value, 0, False, 0) for topic in _TOPICS[:10]
    )


def _rationed(traffic: Callable[[int], bytes], export: list[str]) -> float:
    """Run for a week, and return the erases of the most worn block.

    Time is compressed: the seconds in which the budget lets nothing be written have no traffic.
    """
    rig = Rig(_BLOCKS, uplink={"via": [], "export": export}, limits=_LIMITS)
    rig.node.memory.lendable = _SPARE_BYTES
    sensor, wear, size = rig.connect(b"sensor", 4), rig.node.router.wear, rig.node.store.size
    rate = size // SECONDS_AN_ERASE
    limit = REPLACING * size - (0 if export else YIELD_SECONDS * rate)
    while rig.now < _WEEK * 1000:
        sensor.send(traffic(rig.now // 1000))
        rig.turn(1000)
        while (seconds := (wear.debt - limit) // rate) > 1:
            rig.turn(1000 * min(seconds, 20))
    return max(rig.flash.erases)


def _linked(burst: int, payload_bytes: int, qos: int, period_ms: int) -> float:
    """Run for ten minutes over a cable at 115200 baud, since the rate is steady.

    So few erases say nothing of the most worn block. The result is a bound: the store is taken to
    have had one erase more, and to spread them as evenly as in the other runs.
    """
    mesh = Mesh()
    bridge, board = mesh.add("bridge"), mesh.add("board", _BLOCKS, limits=_LIMITS)
    mesh.join(board, bridge, baud=115200, delay_ms=10)
    mesh.start()
    inbox: Any = bridge.listen("#", durable=bool(qos))
    mesh.run_until_quiet()
    board.broker.node.memory.lendable = _SPARE_BYTES
    sensor, before = Sensor(board), sum(board.flash.erases)
    rounds = _LINKED_SECONDS * 1000 // period_ms
    for _ in range(rounds):
        sensor.publish([(topic, bytes(payload_bytes)) for topic in _TOPICS[:burst]], qos)
        mesh.run(period_ms)
    mesh.run_until_quiet()
    if len(inbox.received) != rounds * burst or sensor.unanswered:
        raise RuntimeError(f"{len(inbox.received)} messages came, out of {rounds * burst}")
    erases = sum(board.flash.erases) - before + 1
    return erases * _WEEK / _LINKED_SECONDS / _BLOCKS + _LEAD
