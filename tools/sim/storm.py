"""One seed's random tree of nodes, under every fault at once, checked against the promises."""

import random
from collections import Counter, defaultdict
from unittest.mock import patch

from midge.errors import StoreFull
from midge.topics.filters import EITHER, compile_filter, matches
from tools.sim.mesh import Inbox, Mesh, Sensor, Site

_EVENT_FILTERS = "e/#", "e/+/x", "e/a/+", "e/a/x", "e/b/>", "e/c*/y", "e/b/y"
_EVENT_TOPICS = [f"e/{first}/{second}" for first in ("a", "b", "cc") for second in "xy"]
_STATE_TOPICS = [f"s/{number}" for number in range(5)]
_STEPS = 120
_FAULT_MS = 12000  # No outage is longer than this.


def storm(seed: int, nodes_max: int = 50) -> Counter[str]:
    """Raise AssertionError if a promise is broken. Return what happened, as counts."""
    with patch("os.urandom", random.Random(seed).randbytes):
        try:
            return _Storm(seed, nodes_max).run()
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise


class _Storm:
    def __init__(self, seed: int, nodes_max: int) -> None:
        self.random = chance = random.Random(seed)
        self.mesh = mesh = Mesh(seed)
        self.counts: Counter[str] = Counter()
        self.attempted: set[bytes] = set()
        self.acknowledged: list[tuple[str, bytes]] = []
        self.values: dict[str, list[bytes]] = defaultdict(lambda: [b""])  # Any of them may be last.
        self.sensors: dict[Site, Sensor] = {}
        depths: dict[Site, int] = {}
        for number in range(2 + int((nodes_max - 1) * chance.random() ** 3)):
            parents = [site for site in mesh.sites if depths[site] < 6]
            site = mesh.add(f"n{number}")
            depths[site] = 0
            if parents:
                parent = chance.choice(parents)
                depths[site] = depths[parent] + 1
                site.settings["uplink"] = {"export": chance.choice([["#"], ["#"], ["e/a/#"], []])}
                for _ in range(chance.choice([1, 1, 1, 2])):
                    udp = chance.random() < 0.5
                    mesh.join(
                        site, parent, udp, delay_ms=chance.randint(1, 20), baud=115200 * (not udp)
                    )

    def run(self) -> Counter[str]:
        mesh, chance = self.mesh, self.random
        mesh.start()
        subscriptions = []
        for site in chance.sample(mesh.sites, min(len(mesh.sites), 8)):
            filters = chance.sample(_EVENT_FILTERS, chance.randint(1, 3))
            site.listen(*filters, durable=True)
            subscriptions.append((site, list(site.inboxes)[-1], filters))
        mesh.run_until_quiet()

        for cable in mesh.cables:
            weather = cable.weather
            weather.loss, weather.damage, weather.repeat = (0.12 * chance.random() for _ in "ldr")
            weather.jitter_ms = chance.randint(0, 30)
        for _ in range(_STEPS):
            self._step()
            mesh.run(chance.choice([0, 0, 5, 20, 100, 700]))

        mesh.run(_FAULT_MS)
        for site in mesh.sites:
            site.flash.watcher = None
            if not site.is_on:
                site.boot()
        for cable in mesh.cables:
            cable.weather.cut, cable.weather.loss, cable.weather.damage = False, 0, 0
        mesh.run_until_quiet(4000)
        for site, name, filters in subscriptions:
            self._check_events(site.inboxes[name], filters)
        self._check_state()
        self.counts["nodes"] = len(mesh.sites)
        self.counts["bytes"] = sum(cable.child.wire.bytes_sent for cable in mesh.cables)
        return self.counts

    def _step(self) -> None:
        chance, site = self.random, self.random.choice(self.mesh.sites)
        assert "refused/protocol" not in site.broker.node.monitor.counters, "peers misunderstood"
        roll = chance.random()
        if not site.is_on:
            site.boot()
        elif roll < 0.08:
            site.cut_power(chance.choice([0, 1, 2, 3, 5]))
            self.mesh.timeline.at(self.mesh.timeline.now + chance.randint(1, _FAULT_MS), site.boot)
            self.counts["power cuts"] += 1
        elif roll < 0.14:
            weather = chance.choice(self.mesh.cables).weather
            weather.cut = True
            end = self.mesh.timeline.now + chance.randint(100, _FAULT_MS)
            self.mesh.timeline.at(end, lambda: setattr(weather, "cut", False))
            self.counts["partitions"] += 1
        elif roll < 0.20:
            text = chance.choice([*_EVENT_FILTERS, *_STATE_TOPICS, "s/#"])
            site.attempt(lambda: self._visit(site, text))
        elif roll < 0.45:
            self._publish_state(site)
        elif roll < 0.70:
            self._publish_by_mqtt(site)
        else:
            for _ in range(chance.choice([1, 1, 3, 20])):
                self._publish_event(site)

    def _visit(self, site: Site, text: str) -> None:
        """A clean subscriber that leaves after a while."""
        inbox, broker, timeline = site.listen(text), site.broker, self.mesh.timeline
        leaves_at = timeline.now + self.random.randint(0, 8000)
        timeline.at(leaves_at, lambda: site.broker is broker and site.attempt(inbox.cancel))

    def _publish_state(self, site: Site) -> None:
        """Set a topic that all nodes fight over, or one whose last value is this node's to say."""
        chance = self.random
        value = b"%d" % chance.getrandbits(32) if chance.random() < 0.7 else b""
        is_own = chance.random() < 0.4
        topic = f"s/{site.name}" if is_own else chance.choice(_STATE_TOPICS)
        self.values[topic].append(value)
        if site.publish(topic, value, int(is_own) or chance.randint(0, 1), True) and is_own:
            self.values[topic] = [value]

    def _publish_event(self, site: Site) -> None:
        chance = self.random
        topic, qos = chance.choice(_EVENT_TOPICS), chance.choice([0, 1, 1, 2])
        padding = bytes(5000 if chance.random() < 0.004 else chance.randint(0, 60))
        payload = b"%s %d %d %s" % (site.name.encode(), len(self.attempted), qos, padding)
        self.attempted.add(payload)
        try:
            if site.publish(topic, payload, qos) and qos:
                self.acknowledged.append((topic, payload))
                self.counts["acknowledged messages"] += 1
        except StoreFull:
            self.counts["refusals"] += 1

    def _publish_by_mqtt(self, site: Site) -> None:
        """Unlike the application, a client can wait for the parent's commit to stand in."""
        chance, messages = self.random, []
        if not (site in self.sensors and self.sensors[site].is_connected()):
            self.sensors[site] = Sensor(site, self._on_acknowledged)
        for _ in range(chance.choice([1, 1, 3, 12])):
            topic = chance.choice(_EVENT_TOPICS)
            payload = b"%s-client %d 1 %s" % (
                site.name.encode(),
                len(self.attempted),
                topic.encode(),
            )
            self.attempted.add(payload)
            messages.append((topic, payload))
        self.sensors[site].publish(messages)
        if site.is_on and site.upward:
            self.counts["sent ahead"] += len(site.spool().ahead)

    def _on_acknowledged(self, payload: bytes) -> None:
        self.acknowledged.append((payload.split()[3].decode(), payload))
        self.counts["acknowledged messages"] += 1

    def _check_events(self, inbox: Inbox, filters: list[str]) -> None:
        compiled = [compile_filter(text.encode(), EITHER) for text in filters]
        assert set(inbox.payloads) <= self.attempted, "a payload was altered"
        received = [payload for payload in inbox.payloads if payload.split()[2] != b"0"]
        latest: dict[bytes, int] = {}
        for payload in received:
            publisher, number = payload.split()[:2]
            assert int(number) > latest.get(publisher, -1), f"repeated or late: {payload[:12]!r}"
            latest[publisher] = int(number)
        owed = {
            payload
            for topic, payload in self.acknowledged
            if any(matches(one, topic.encode()) for one in compiled)
        }
        assert not (lost := owed - set(received)), f"lost: {sorted(p[:12] for p in lost)}"
        self.counts["deliveries"] += len(received)

    def _check_state(self) -> None:
        sites = self.mesh.sites
        for site in sites:
            site.listen("s/#")
        self.mesh.run_until_quiet(4000)
        for topic, values in self.values.items():
            found = {site.name: site.retained(topic) for site in sites}
            assert len(set(found.values())) == 1, f"{topic} differs: {found}"
            assert (found["n0"] or b"") in values, (
                f"{topic} is {found['n0']!r}, not one of {values}"
            )
