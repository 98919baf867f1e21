"""Sends the same seeded traffic to a broker with the fast path and one without. Any interpreter."""

import random
import sys
from struct import pack

from midge.mqtt.session import Session
from tools.kit import packets
from tools.kit.rig import Rig, Stream

TOPICS = [b"a/1", b"a/2", b"a/1/x", b"b/1", b"c", b"a/\xc3\xa9", b"a/" + b"t" * 120]
ODD_TOPICS = [b"", b"a/+", b"a/\xc0\x80", b"$SYS/x", b"$a", b"a" + b"/" * 32, b"a/" + b"t" * 249]
FILTERS = [b"a/#", b"a/+", b"a/1", b"+/1", b"#", b"$smf/!a/2", b"$share/g/b/#"]
RULES = {"name": "anonymous", "publish": ["a/#", "b/#"], "subscribe": ["a/#", "!a/2"]}
SIZES = [0, 1, 20, 20, 20, 20, 117, 118, 119, 120, 121, 122, 123, 600]


def chance(percent):
    return random.randrange(100) < percent


class Member(Stream):
    def __init__(self, rig, name):
        super().__init__(rig, {"anonymous": True})
        self.version = 4 + chance(50)
        self.owed = []  # PUBACKs
        limits = random.choice(
            [b"", b"", b"", b"", b"\x22\0\x02", b"\x21\0\x03", b"\x27\0\0\0\x82"]
        )
        will = b"a/will", name, 0, b""
        self.connection.feed(packets.connect(name, self.version, not chance(10), 0, limits, will))
        self.connection.session.last_id = 0xFFF0  # about to wrap

    def subscription(self):
        options = random.randrange(3) | (4 if self.version == 5 and chance(30) else 0)
        identifier = b"\x0b\x07" if chance(5) else b""
        text = random.choice(FILTERS if chance(20) else FILTERS[:5])
        return packets.subscribe(self.version, [text], options, identifier)

    def publications(self):
        qos, data = random.randrange(2), b""
        topics = [random.choice(TOPICS), random.choice(TOPICS)]
        for _ in range(random.choice([1, 2, 8, 40])):
            odd = chance(1)
            topic = random.choice(ODD_TOPICS if odd and chance(50) else topics)
            flags = random.randrange(16) if odd and chance(50) else qos << 1
            number = pack(">H", 0 if odd and chance(20) else random.randint(1, 65535))
            head = packets.text(topic) + (number if flags & 6 else b"")
            head += packets.table(self.version, b"\x01\x01" if chance(2) else b"")
            one = packets.frame(
                0x30 | flags, head + pack("B", random.randrange(256)) * random.choice(SIZES)
            )
            if odd and chance(30):
                at = random.randrange(min(8, len(one)))
                one = one[:at] + pack("B", random.randrange(256)) + one[at + 1 :]
            data += one
        return data

    def sort_packets(self):
        """Return the messages, then the other packets: only their interleaving may differ."""
        found = self.read()
        messages = [one for one in found if one[0] >> 4 == packets.PUBLISH]
        deliveries = [packets.Delivery(self.version, *one) for one in messages]
        self.owed += [message.answer() for message in deliveries if message.qos == 1]
        return messages, [one for one in found if one[0] >> 4 != packets.PUBLISH], self.is_open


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
    rig = Rig(128, **settings)
    broker = rig.broker
    members = [Member(rig, b"m%d" % number) for number in range(4)]
    heard = []
    if seed % 2:
        add_slow_takers(broker, heard)
    for _ in range(60):
        number = random.randrange(4)
        if not members[number].is_open:
            members[number] = Member(rig, b"m%d" % number)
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
        rig.run_until_idle()
        monitor = broker.node.monitor
        yield (
            [member.sort_packets() for member in members],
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
