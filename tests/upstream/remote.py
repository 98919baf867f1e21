"""A scripted MQTT broker at the far end of an Upstream, in the test's process and its time."""

from midge.settings import normalise
from midge.topics.filters import MQTT, compile_filter, matches
from midge.upstream.upstream import Upstream
from tools.kit import packets
from tools.kit.rig import Rig


class Site:
    """A board with one upstream broker, which has no subscription identifiers."""

    def __init__(self, version=5, blocks=128, **table):
        self.rig = Rig(blocks, health=False, messaging=True)
        self.table = {"url": "mqtt://broker", "protocol": "5" if version == 5 else "3.1.1"}
        self.table.update(table)
        self.version = version
        self.is_up = True
        self.hangs_up_on = lambda topic, payload: False  # The payload of a filter is None.
        self.ignores = lambda: False
        self.is_over_quota = lambda topic: False
        self.refuses = self.overlooks = b""  # a topic, and a filter
        self.connects = []  # the time of each
        self.cut_every = 0  # bytes
        self.hang_ups = 0
        self.taken = []  # topic, payload and time
        self.retained, self.filters, self.unacknowledged = {}, {}, {}
        self._has_session, self._client, self._packet_id = False, None, 0
        self._attach()

    def power_cycle(self):
        self._client = None
        self.rig.power_cycle()
        self._attach()

    def cut(self):
        self.is_up = False
        self._hang_up()
        self.run(0.1)

    def run(self, seconds):
        for _ in range(int(seconds * 20)):
            self.rig.now += 50
            self.rig.run_until_idle()
            while self._client and (self._upward or self._downward):
                self._serve()
                self.rig.run_until_idle()

    def publish(self, topic, payload, qos=1, retain=False):
        """Publish on the board."""
        assert self.rig.broker.publish(topic, payload, qos, retain)

    def command(self, topic, payload, qos=1, retain=False, properties=b""):
        """Publish at the broker."""
        if retain:
            self.retained[topic] = payload
        if any(matches(compile_filter(each, MQTT), topic) for each in self.filters):
            self._deliver(topic, payload, qos, retain and self.version == 5, properties)

    def payloads(self, start):
        """Return what the broker has taken on topics that start so, each payload once."""
        firsts = []
        for topic, payload, _ in self.taken:
            if topic.startswith(start) and payload not in firsts:
                firsts.append(payload)
        return firsts

    def dead(self):
        return self.rig.counters.get("dead/keeps_failing", 0)

    def write(self, buffer, count):
        self._upward += bytes(buffer[:count])
        return count

    def close(self):
        self._client = None

    def _attach(self):
        self.upstream = Upstream(
            self.rig.node, normalise({"upstreams": [self.table]})["upstreams"][0]
        )
        self.upstream.dial = self._dial
        self.events = []
        self.rig.node.log = self.events.append

    def _dial(self, address):
        if not self.is_up:
            return self.upstream.on_failed("it is away")
        self._upward, self._downward, self._carried = b"", b"", 0
        self._client = self.upstream.on_connected(self)

    def _hang_up(self):
        if self._client:
            self._client.close()
            self._client = None
            self.hang_ups += 1

    def _serve(self):
        arrived, self._upward = packets.split(self._upward)
        is_well = True
        for first, body in arrived:
            self._carried += len(body) + 2
            is_cut = 0 < self.cut_every < self._carried
            is_well = is_well and not is_cut and self._answer(first, body)
        answers, self._downward = self._downward, b""
        self._client.feed(answers)
        if not is_well:
            self._hang_up()

    def _answer(self, first, body):
        is_five = self.version == 5
        if first == 0x10:
            self.connects.append(self.rig.now)
            stated = b"\2\x29\0" * is_five
            self._downward = packets.frame(0x20, bytes((self._has_session, 0)) + stated)
            self._downward += b"".join(
                [self.unacknowledged[n] for n in sorted(self.unacknowledged)]
            )
            self._has_session = True
        elif first >> 4 == 3:
            return self._take(packets.Delivery(self.version, first & 15, body))
        elif first == 0x82:
            return self._subscribe(body[:2], body[4 + is_five : -1])
        elif first == 0xA2:
            self.filters.pop(body[4 + is_five :], None)
        elif first == 0x40:
            self.unacknowledged.pop(packets.packet_id_of(body), None)
        elif first == 0xC0:
            self._downward += b"\xd0\0"
        return True

    def _take(self, message):
        if self.hangs_up_on(message.topic, message.payload):
            return False
        if message.topic == self.refuses:
            self._downward += packets.acknowledge(4, message.packet_id, b"\x87")
        elif self.is_over_quota(message.topic):
            self._downward += packets.acknowledge(4, message.packet_id, b"\x97")
        elif not self.ignores():
            self.taken.append((message.topic, message.payload, self.rig.now))
            self._downward += message.answer()
            self.command(
                message.topic, message.payload, message.qos, message.retain, message.properties
            )
        return True

    def _subscribe(self, packet_id, text):
        if self.hangs_up_on(text, None):
            return False
        if text == self.overlooks:
            return True
        self.filters[text] = None
        self._downward += packets.frame(0x90, packet_id + b"\0" * (self.version == 5) + b"\1")
        for topic, payload in self.retained.items():
            if payload and matches(compile_filter(text, MQTT), topic):
                self._deliver(topic, payload, 1, True, b"")
        return True

    def _deliver(self, topic, payload, qos, retain, properties):
        self._packet_id += 1
        data = packets.publish(
            self.version, topic, payload, qos, retain, self._packet_id, properties
        )
        if qos:
            self.unacknowledged[self._packet_id] = data
        if self._client:
            self._downward += data
