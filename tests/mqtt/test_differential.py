"""The same random conversations with Midge and with Mosquitto must have the same results."""

import random
import socket

import pytest

from tools.kit import packets

TOPICS = [b"a", b"a/b", b"a/b/c", b"a/", b"/a", b"b//c", "é/b".encode(), b"$x/b"]
FILTERS = [*TOPICS, b"#", b"+", b"a/#", b"+/b", b"+/+", b"a/+/c", b"/#", b"+//+", b"$x/#"]
PROPERTIES = [b"", b"\x01\1", b"\x03\0\1t", b"\x09\0\2\0\1", b"\x26\0\1k\0\1v\x26\0\1k\0\1u"]


class Party:
    """A client with one subscription at most, as brokers may differ over overlapping ones."""

    def __init__(self, dial, name, version):
        self.dial, self.name, self.version = dial, name, version
        self.client = self.filter = self.kept = self.will_topic = None

    def connect(self, clean, will):
        self.client, self.will_topic = self.dial(), will and will[0]
        forever = packets.FOREVER
        return self.say(packets.connect(self.name, self.version, clean, 0, forever, will))

    def leave(self, politely):
        self.client.send(packets.GOODBYE * politely)
        self.client.socket.shutdown(socket.SHUT_WR)
        while self.client.read():
            pass
        self.client = None

    def say(self, data=b""):
        """Finish every exchange that data starts, and return what was heard, less the details."""
        heard, quiet = [], 0
        while quiet < 2:  # Either broker may send a retained message after a ping's answer.
            found, data = self.client.exchange(data), b""
            quiet = 0 if found else quiet + 1
            for first, body in found:
                if first >> 4 == 3:
                    m = packets.Delivery(self.version, first, body)
                    heard.append((m.topic, m.payload, m.qos, m.retain, m.properties))
                    data += m.answer()
                elif first in (0x50, 0x62):
                    data += bytes([0x62 if first == 0x50 else 0x70, 2]) + body[:2]
                elif first in (0x20, 0x90, 0xB0):
                    heard.append((first, body[:2] if first == 0x20 else body))
        return heard


def converse(dial, seed):
    dice = random.Random(seed)
    parties = [Party(dial, b"%d-%d" % (seed, n), v) for n, v in enumerate((3, 4, 5, 5))]
    for step in range(150):
        party, action, payload = dice.choice(parties), dice.random(), b"%d" % step
        version, heard = party.version, []
        if not party.client:
            will = dice.choice(TOPICS[:-1]), payload, 2 * dice.randrange(3) + dice.randrange(2), b""
            clean = dice.random() < 0.3
            heard = party.connect(clean, dice.choice([will, None]))
            if version == 3:  # 3.1 has no Session Present, but Mosquitto sets the bit
                heard[0] = heard[0][1][1:]
        elif action < 0.1:
            party.leave(action < 0.05)
        elif action < 0.35:
            wanted = dice.choice(FILTERS)
            options = dice.randrange(3) | dice.choice([0, 4, 8, 0x10, 0x20]) * (version == 5)
            # Mosquitto 2.0 keeps a replaced subscription's No Local and Retain As Published.
            if party.filter and (party.filter, party.kept) != (wanted, options & 12):
                heard = party.say(packets.unsubscribe(version, party.filter))
            heard += sorted(party.say(packets.subscribe(version, [wanted], options)), key=repr)
            party.filter, party.kept = wanted, options & 12
        else:
            topic, qos, retain = dice.choice(TOPICS), dice.randrange(3), dice.random() < 0.3
            if topic == party.will_topic:  # Midge raises the QoS of a birth message.
                qos = 2
            payload *= dice.choice([0, 1, 1, 1, 1, 1500])
            extra = dice.choice(PROPERTIES)
            heard = party.say(packets.publish(version, topic, payload, qos, retain, 1, extra))
        yield step, heard, [each.say() for each in parties if each.client]


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 60))]
)
def test_midge_and_mosquitto_agree(serve, mosquitto, dial, seed):
    port = serve()
    ours = list(converse(lambda: dial(port), seed))
    theirs = list(converse(lambda: dial(mosquitto.port), seed))
    for our_step, their_step in zip(ours, theirs, strict=True):
        assert our_step == their_step
    assert sum(len(heard) for _, _, others in ours for heard in others) > 5
