"""Sends the same seeded traffic to a broker with the fast path and one without. Any interpreter."""

import random
import sys
from struct import pack

from midge import Broker
from midge.clock import Clock
from midge.mqtt.session import Session
from midge.mqtt.wire import packet, sized
from tools.flash.nor import NorFlash, nor_medium

TOPICS = [b"a/1", b"a/2", b"a/1/x", b"b/1", b"c", b"a/\xc3\xa9", b"a/" + b"t" * 120]
ODD_TOPICS = [b"", b"a/+", b"a/\xc0\x80", b"$SYS/x", b"$a", b"a" + b"/" * 32, b"a/" + b"t" * 249]
FILTERS = [b"a/#", b"a/+", b"a/1", b"+/1", b"#", b"$smf/!a/2", b"$share/g/b/#"]
RULES = {"name": "anonymous", "publish": ["a/#", "b/#"], "subscribe": ["a/#", "!a/2"]}
SIZES = [0, 1, 20, 20, 20, 20, 117, 118, 119, 120, 121, 122, 123, 600]


class Pipe:
    def __init__(self):
        self.data = b""
        self.is_open = True

    def write(self, buffer, count):
        self.data += bytes(buffer[:count])
        return count

    def close(self):
        self.is_open = False

    def packets(self):
        data, self.data, found = self.data, b"", []
        while data:
            size = 2 + data[1] if data[1] < 0x80 else 3 + (data[1] & 0x7F) + (data[2] << 7)
            found.append(data[:size])
            data = data[size:]
        return found


def chance(percent):
    return random.randrange(100) < percent


class Member:
    def __init__(self, broker, name):
        self.five = chance(50)
        self.owed = []  # PUBACKs
        self.pipe = Pipe()
        self.connection = broker.server.accept(self.pipe, {"anonymous": True})
        limits = random.choice(
            [b"", b"", b"", b"", b"\x22\0\x02", b"\x21\0\x03", b"\x27\0\0\0\x82"]
        )
        flags = pack("BBH", 4 + self.five, 4 if chance(10) else 6, 0)
        body = sized(b"MQTT") + flags + self.properties(limits) + sized(name)
        will = self.properties() + sized(b"a/will") + sized(name)
        self.connection.feed(packet(0x10, body + will))
        self.connection.session.last_id = 0xFFF0  # about to wrap

    def properties(self, encoded=b""):
        return pack("B", len(encoded)) + encoded if self.five else b""

    def subscription(self):
        options = random.randrange(3) | (4 if self.five and chance(30) else 0)
        head = b"\0\1" + self.properties(b"\x0b\x07" if chance(5) else b"")
        text = random.choice(FILTERS if chance(20) else FILTERS[:5])
        return packet(0x82, head + sized(text) + pack("B", options))

    def publications(self):
        qos, data = random.randrange(2), b""
        topics = [random.choice(TOPICS), random.choice(TOPICS)]
        for _ in range(random.choice([1, 2, 8, 40])):
            odd = chance(1)
            topic = random.choice(ODD_TOPICS if odd and chance(50) else topics)
            flags = random.randrange(16) if odd and chance(50) else qos << 1
            number = pack(">H", 0 if odd and chance(20) else random.randint(1, 65535))
            head = sized(topic) + (number if flags & 6 else b"")
            head += self.properties(b"\x01\x01" if chance(2) else b"")
            one = packet(
                0x30 | flags, head + pack("B", random.randrange(256)) * random.choice(SIZES)
            )
            if odd and chance(30):
                at = random.randrange(min(8, len(one)))
                one = one[:at] + pack("B", random.randrange(256)) + one[at + 1 :]
            data += one
        return data

    def read(self):
        """Return the messages, then the other packets: only their interleaving may differ."""
        packets = self.pipe.packets()
        for one in packets:
            if one[0] & 0xF6 == 0x32:
                at = 2 + (one[1] >= 0x80)
                at += 2 + (one[at] << 8 | one[at + 1])
                self.owed.append(b"\x40\x02" + one[at : at + 2])
        messages = [one for one in packets if one[0] >> 4 == 3]
        return messages, [one for one in packets if one[0] >> 4 != 3], self.pipe.is_open


def add_slow_takers(broker, heard):
    """Have runs routed: to a callback that answers, and to an absent session that fills up."""

    def answer(message):
        heard.append((message.topic, message.payload))
        broker.publish("b/1", len(heard), 0)

    broker.subscribe(random.choice(["a/1", "a/#", "c"]), answer)
    absent = Session(broker.node.router, b"absent")
    absent.set_expiry(1000)
    absent.subscribe(random.choice(TOPICS), 1)
    absent.backlog.quota = 3000


def history(seed, burst_bytes):
    """Yield what every client and callback sees after each step, and how much was stored."""
    random.seed(seed)
    settings = {"limits": {"burst_bytes": burst_bytes, "packet_bytes": 1000}}
    if seed % 3 == 0:
        settings["users"] = [RULES]
    broker = Broker(settings, nor_medium(NorFlash(128)), Clock(lambda: 0))
    broker.node.log = lambda line: None
    members = [Member(broker, b"m%d" % number) for number in range(4)]
    heard = []
    if seed % 2:
        add_slow_takers(broker, heard)
    for _ in range(60):
        number = random.randrange(4)
        if not members[number].pipe.is_open:
            members[number] = Member(broker, b"m%d" % number)
        member = members[number]
        data = member.subscription() if chance(15) else member.publications()
        cut = random.randrange(len(data)) if chance(30) else 0
        for part in (data[:cut], data[cut:]):
            member.connection.feed(part)
        if chance(30):  # another in the same turn
            member = random.choice(members)
            member.connection.feed(member.publications())
        for member in members:
            if chance(80):
                member.connection.feed(b"".join(member.owed))
                member.owed = []
        while not broker.poll():
            pass
        monitor = broker.node.monitor
        yield (
            [member.read() for member in members],
            heard[:],
            dict(monitor.counters),
            broker.node.store.last_seq(),
            monitor.received,
            monitor.sent,
        )
        heard.clear()


def compare(seed):
    """Return how many messages were delivered, and how many a full backlog missed."""
    slow = list(history(seed, 0))
    for step, fast in enumerate(history(seed, random.choice([300, 2048]))):
        assert fast == slow[step], f"seed {seed}, step {step}"
    return slow[-1][-1], slow[-1][2].get("dropped/backlog_full", 0)


def totals(seeds):
    results = [compare(seed) for seed in seeds]
    return sum(sent for sent, _ in results), sum(refused for _, refused in results)


if __name__ == "__main__":
    print(*totals(range(1, int(sys.argv[1]))))
