"""A busy board whose heap runs out all through its turns. Runs on the unix port."""

import sys

import midge.store.store  # noqa: F401 (first, or the imports nest too deeply)
from midge import Broker
from midge.clock import Clock
from midge.link.serial import SerialLink
from midge.topics.filters import MQTT, compile_filter
from tests.faults.devices import Books, Device, number_in
from tests.faults.heap import Flash, Pipe, with_only
from tools.flash.nor import Noise

FILTERS = b"data/# data/+/a state/# state/+/b +/one/# state/two/a $share/pool/data/#".split()
FEEDS = b"$get/state/# $latest/data/# $replay/all/data/# $replay/last:1/# $queue/~mine".split()
MESSAGING = {
    "queues": [{"name": "jobs", "filters": ["data/#"]}],
    "replay": {"filters": ["data/+/b"], "quota": 4000},
}
# Seeds take turns at these: the node that has the queue, and whether its worker is on the parent.
LAYOUTS = (None, False), ("board", False), ("parent", False), ("board", True)
# RFC 7914, section 11: the password "passwd" with the salt "salt", in one round.
HASH = "pbkdf2-sha256:1:73616c74:55ac046e56e3089fec1691c22544b605f94185216dde0465e68b9d57c20dacbc"
USER = {"name": "device", "password": HASH}
SIZES = 5, 5, 40, 40, 200, 700, 1500, 3000


class Site:
    def __init__(self, seed):
        self.dice, self.books, self.now = Noise(seed), Books(), 0
        self.queue_at, is_worker_far = LAYOUTS[seed % len(LAYOUTS)]
        # A loan is a second copy, and the store must compact without ever being full.
        self.flash, self.up, self.down = Flash(96 if is_worker_far else 48), Pipe(), Pipe()
        self.counters = {}
        self.called = bytearray(20000)
        self.downlink = SerialLink(self.down.send)
        downlinks = [{"type": "link", "link": self.downlink}]
        self.parent = self.start(Flash(128), name="parent", downlinks=downlinks)
        self.power_on()
        self.roamers = [
            Device(name, version, self.books)
            for name, version in ((b"one", 4), (b"two", 5), (b"three" * 9, 5), (b"four", 4))
        ]
        self.keeper, self.worker, self.far = self.readers = [
            Device(name, 5, self.books) for name in (b"keeper", b"worker", b"far")
        ]
        self.devices = self.roamers + self.readers
        self.at_parent = [self.far] + [self.worker] * is_worker_far

    def start(self, flash, **settings):
        if self.queue_at:
            settings.update(MESSAGING if settings["name"] == self.queue_at else {"messaging": True})
        broker = Broker(dict(settings, users=[USER]), flash.medium(), Clock(lambda: self.now))
        broker.node.log = lambda line: None
        return broker

    def power_on(self):
        self.uplink = SerialLink(self.up.send)
        self.broker = self.start(
            self.flash,
            name="board",
            uplink={"export": ["data/#"], "via": [{"type": "link", "link": self.uplink}]},
            limits={"buffer_bytes": 2048, "send_bytes": 256, "window": 8},
        )
        self.node = self.broker.node
        self.node.monitor.counters = self.counters
        self.broker.subscribe("data/#", self.on_message)
        if self.queue_at:
            # Otherwise its first reader would add the log to the tables.
            self.broker.messaging.bindings.replay_log()
        charged = sum(session.borrowed for session in self.broker.server.sessions.values())
        self.memory = self.node.memory.free + charged, self.node.memory.lendable
        self.called_from = self.books.count

    def cut_power(self):
        for device in self.devices:
            if device not in self.at_parent:
                device.lose_connection()
        self.power_on()

    def on_message(self, message):
        self.called[message.payload[0] << 8 | message.payload[1]] = 1

    def turn(self, milliseconds=20, blocks=None):
        self.now += milliseconds
        self.from_parent, self.arrivals = self.down.read(), []
        for device in self.devices:
            if device.connection is not None:
                size = self.dice.choice((300, 1460, 9000)) if blocks else 9000
                data, device.outgoing = device.outgoing[:size], device.outgoing[size:]
                if device in self.at_parent:
                    device.connection.feed(data)
                    device.connection.writable()
                else:
                    self.arrivals.append((device.connection, data))
        if blocks is None:
            self.board_turn()
        else:
            with_only(blocks, not self.dice.below(6), self.board_turn)
        self.downlink.feed(self.up.read(), self.now)
        self.parent.poll()
        for device in self.devices:
            if device.connection is not None:
                device.listen()

    def board_turn(self):
        self.node.clock.update()
        try:  # noqa: SIM105 (MicroPython has no contextlib)
            self.uplink.feed(self.from_parent, self.now)
        except MemoryError:  # as the loop does, in which a carrier runs
            pass
        for connection, data in self.arrivals:
            if data:
                connection.feed(data)
            connection.writable()
        self.broker.poll()

    def act(self):
        dice = self.dice
        for reader in self.readers:
            if reader.connection is None and not dice.below(3):
                self.connect(reader, True)
        device, choice = dice.choice(self.roamers), dice.below(24)
        if device.connection is None or not choice:
            is_lasting = dice.below(8) < (7 if device in self.roamers[:2] else 3)
            self.connect(device, is_lasting, not dice.below(8), dice.choice((0, 8, 8, 400)))
        elif not device.is_in or len(device.unanswered) > 3 or len(device.outgoing) > 3000:
            pass
        elif choice == 1:
            device.say_goodbye()
        elif choice == 2:
            device.connection.close()
        elif choice < 6:
            device.set_subscribed(dice.choice(FILTERS), choice < 5, dice.below(3))
        elif choice < 8:
            device.set_subscribed(dice.choice(FEEDS), dice.below(4) > 0, dice.below(2))
        else:
            retain = not dice.below(4)
            topic = b"/".join(
                [b"state" if retain else b"data", device.name, dice.choice(b"a b".split())]
            )
            device.publish(topic, dice.choice(SIZES), dice.below(3), retain)

    def connect(self, device, *arguments):
        broker = self.parent if device in self.at_parent else self.broker
        device.connect(broker.server, *arguments)

    def rest(self, seconds=3):
        """Take turns with heap to spare, until nothing has moved for so long."""
        quiet_ms = 0
        for _ in range(3000):
            for reader in self.readers:
                if reader.connection is None:
                    self.connect(reader, True)
            self.turn(250 if quiet_ms else 20)
            is_busy = any(device.connection and device.is_busy() for device in self.devices)
            is_busy = is_busy or self.node.router.neighbours[0].backlog.count
            quiet_ms = 0 if is_busy else quiet_ms + 250
            if quiet_ms > 1000 * seconds:
                return
        raise AssertionError("the site never comes to rest")

    def open(self):
        self.rest()
        self.keeper.set_subscribed(b"data/#", True)
        self.keeper.set_subscribed(b"gone/+", True)
        self.worker.set_subscribed(b"$queue/jobs" if self.queue_at else b"data/#", True)
        self.far.set_subscribed(b"data/#", True)
        self.rest()
        self.usual_tables = self.tables()

    def suffer(self, turns):
        dice = self.dice
        for _ in range(turns):
            for _ in range(4):
                self.act()
            blocks = None if dice.below(3) else dice.below(8 << dice.below(10))
            self.turn(dice.choice((5, 20, 20, 400)), blocks)

    def check_promises(self):
        self.rest(20)  # A loan that was lost comes back once its lease is over.
        books = self.books
        for reader in self.readers:
            lost = [number for number in books.promised if number not in reader.received]
            assert not lost, (reader.name, lost, self.counters)
        for reader in (self.keeper, self.far):
            twice = [number for number in books.single if reader.received.get(number, 0) > 1]
            assert not twice, "%s got %s twice" % (reader.name, twice)
        missed = [n for n in books.promised if n > self.called_from and not self.called[n]]
        assert len(missed) <= self.counters.get("dropped/memory", 0), "no call for %s" % missed
        for topic, number in books.values.items():
            value = self.node.router.retainer.get(topic)
            assert value and (value.first_chunk or number_in(bytes(value.payload)) >= number), topic
        for device in self.roamers:
            self.check_filters(device)

    def check_filters(self, device):
        session = self.broker.server.sessions.get(device.name)
        assert session or not device.has_session, "the session of %s is lost" % device.name
        for text in FILTERS if device.has_session else ():
            compiled = b"\xfe" * text.startswith(b"$share") + compile_filter(text, MQTT)
            is_there = bool(self.node.router.trie.get(compiled, session.id))
            assert device.filters.get(text) in (is_there or None, False), (device.name, text)
            if text.startswith(b"$share") and device.filters.get(text) and device.is_in:
                assert compiled in session.shares, "the seat of %s is lost" % device.name

    def stored(self):
        """Return what RAM says that a power cut would leave."""
        catalog, retained = self.node.store.catalog, self.node.store.retained
        sessions = {
            backlog.name: sorted(catalog.trie.filters(backlog.id))
            for backlog in self.node.backlogs(b"S")
        }
        return sessions, retained.count, retained.size

    def tables(self):
        node, server = self.node, self.broker.server
        catalog, trie, log = node.store.catalog, node.router.trie, node.store.log
        durable = [backlog for backlog in catalog.backlogs.values() if backlog.kind]
        aliases = node.router.neighbours[0].connection._alias_bytes
        return {
            "clients": (len(server.clients), server.online),
            "sessions": sorted(server.sessions),
            "destinations": len(node.router.destinations),
            "backlogs": sorted(
                (backlog.kind, backlog.name, backlog.count, backlog.size, list(backlog.flight))
                for backlog in catalog.backlogs.values()
                if backlog.kind not in (b"R", b"E") and backlog not in self.losses()
                if backlog.count or backlog.kind != b"W"
            ),
            "catalog": catalog.size - sum(catalog.size_of(backlog) for backlog in durable),
            "filters": (trie.count, trie.cells.used, len(trie.keys)),
            "memory": (
                node.memory.free + aliases - self.memory[0],
                node.memory.lendable - self.memory[1],
            ),
            "segments": sorted(list(log.order) + list(log.free) + log.doomed),
            "uploads": list(node.store.compactor.pinned),
            "bindings": self.queue_at and self.broker.messaging.bindings.count,
            "wills": (len(server.table.wills._wills), len(server.table.wills._records)),
        }

    def losses(self):
        return list(self.node.router.losses._entries.values())

    def check_tables(self):
        """Send the roamers away for good. Nothing of them may be left."""
        for device in self.roamers:
            self.connect(device, False)
        self.rest()
        for device in self.roamers:
            device.say_goodbye()
        self.rest(64)
        unheard = [number for number in self.books.wills if number not in self.keeper.received]
        assert not unheard, "the wills %s were not published" % unheard
        for name, value in self.tables().items():
            assert value == self.usual_tables[name], (name, value, self.usual_tables[name])
        store = self.node.store
        store.compact()
        assert len(store.log.order) <= 10 + store.retained.size // 2048, len(store.log.order)


def run(seed, turns):
    site = Site(seed)
    site.open()
    site.suffer(turns)
    site.check_promises()
    site.check_tables()
    site.suffer(turns)
    site.cut_power()
    site.check_promises()
    site.suffer(turns)
    site.check_promises()
    site.node.flush()
    before = site.stored()
    site.cut_power()
    assert site.stored() == before, (site.stored(), before)
    site.check_tables()
    counters = site.counters
    expected = "store/torn", "store/over_budget"  # The power is cut, and the store is tiny.
    alarms = [name for name in counters if name.split("/")[0] == "store" and name not in expected]
    assert not alarms and "refused/protocol" not in counters, counters
    print(len(site.books.promised), counters["heap/short"], site.flash.erases)


if __name__ == "__main__":
    run(int(sys.argv[1]), int(sys.argv[2]))
