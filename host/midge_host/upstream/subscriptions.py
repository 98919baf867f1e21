"""Keeps one connection's subscriptions equal to the imports and what the mesh is interested in."""

import logging
import random
from collections.abc import Callable
from itertools import count

from paho.mqtt.client import MQTTMessage
from paho.mqtt.reasoncodes import ReasonCode

from midge.forward.interest import DURABLE, is_anchored
from midge.topics.covers import covers
from midge.topics.filters import is_exact, is_exception, matches
from midge.topics.trie import Trie
from midge_host.settings.upstreams import Upstream
from midge_host.upstream.client import Client
from midge_host.upstream.memory import Notes
from midge_host.upstream.translation import Filters

ASKED_AT_ONCE = 200  # retained values, by name
_REST_OF_LEVEL, _ANY_LEVELS = b"\xfc", b"\xfd"  # in a compiled filter
_LASTING = 1  # an option in the trie
_SERIAL_BITS = 14  # of a subscription identifier; the others tell this connection from earlier ones
_REPEAT = 1  # the serial of a subscription that lasts only until it has brought retained values

log = logging.getLogger("midge")


def _widen(compiled: bytes) -> bytes:
    """MQTT has no `abc*`, so ask for the whole level."""
    levels = compiled.split(b"/")
    return b"/".join(_REST_OF_LEVEL if _REST_OF_LEVEL in level else level for level in levels)


class Subscriptions:
    def __init__(self, settings: Upstream, client: Client, remembered: Notes) -> None:
        self._settings = settings
        self._client = client
        self._levels = remembered  # of what the broker's session holds, perhaps from long ago
        self._imports = Filters(settings.imports)
        self._imported = [each for each in self._imports.compiled if not is_exception(each)]
        self._excepted = [each[1:] for each in self._imports.compiled if is_exception(each)]
        self._wanted: dict[bytes, dict[bytes, int]] = {}  # by the filter that serves them
        self._unconfirmed: set[bytes] = set()  # remembered, and not yet wanted again
        self._refused: set[bytes] = set()  # by the broker, on this connection
        self._unwanted: set[bytes] = set()  # These stay until their replacements are granted.
        self._asked: dict[int, bytes] = {}  # by packet id
        self._asked_by_name: dict[int, bytes] = {}  # only for a topic's retained value
        self.granted: set[bytes] = set()  # of each kind, until the Mirror has seen to them
        self.granted_by_name: set[bytes] = set()
        self.on_withdrawn: Callable[[bytes], object] = len  # The Mirror sets this.
        self._serials = count()
        self._epoch = random.getrandbits(_SERIAL_BITS - 1) + 1
        self._has_answered = self._has_seen_every_filter = False
        if not client.allowance.session_present:
            remembered.clear()
        self._subscribed = Trie()  # the same filters, for matching
        for wide, level in remembered.values.items():
            self._note(wide, level)
        self._advertise_imports()

    def wants(self, compiled: bytes) -> bool:
        """A filter that starts with a wildcard could draw down a whole broker, so it stays here."""
        is_imported = any(covers(each, compiled) for each in self._granted_imports())
        is_possible = is_anchored(compiled) and _widen(compiled) not in self._refused
        return self._settings.follow_subscriptions and is_possible and not is_imported

    def advertise(self, compiled: bytes, level: int) -> None:
        wide = _widen(compiled)
        is_new = wide not in self._wanted and wide not in self._unwanted
        served = self._wanted.setdefault(wide, {})
        served[compiled] = level
        self._unconfirmed.discard(compiled)
        if not level:
            del served[compiled]
        if not served:
            del self._wanted[wide]
            if not is_new:
                self._unwanted.add(wide)
            return
        self._unwanted.discard(wide)
        is_resumed = self._levels.get(wide) > 0
        self._note(wide, max(served.values()))
        if is_new:
            # An outage hides changes: brokers save up no Direct messages, and only so many others.
            self._asked[self._repeat(wide, is_resumed)] = wide

    def mark_pass(self, done: bool) -> None:
        if not done:
            served = {compiled for each in self._wanted.values() for compiled in each}
            self._unconfirmed = served.difference(self._imported)
            return
        for compiled in list(self._unconfirmed):
            self.advertise(compiled, 0)
        self._has_seen_every_filter = True

    def withdraw_unwanted(self) -> None:
        """Call it when all changes have been advertised. A wider filter may yet be refused."""
        if not self._asked:
            if self._has_seen_every_filter:
                self._unwanted |= self._levels.values.keys() - self._wanted.keys()
            self._has_seen_every_filter = False
            while self._unwanted:
                self._withdraw(self._unwanted.pop())

    def ask_again(self, compiled: bytes) -> None:
        """Have the retained values sent again that match a filter, or all if it is empty."""
        if compiled and is_exact(compiled):
            if self.covers(compiled):
                self.ask_for_retained(compiled)
            return
        for wide in self._wanted.keys() - self._asked.values():
            self._asked[self._repeat(wide)] = wide

    def on_answer(self, packet_id: int, reason: ReasonCode) -> bool:
        """Return True if a filter has been refused."""
        self._has_answered = True
        if (topic := self._asked_by_name.pop(packet_id, None)) and not reason.is_failure:
            self.granted_by_name.add(topic)
        if wide := self._asked.pop(packet_id, None):
            name, text = self._settings.name, self._text(wide)
            if reason.is_failure:
                log.warning("%s: may not subscribe to %s: %s", name, text, reason)
                self._refused.add(wide)
                self._wanted.pop(wide, None)
                self._note(wide, 0)
                self._advertise_imports()
                return True
            self.granted.add(wide)
            log.info("%s: subscribed to %s", name, text)
        return False

    @property
    def is_asking(self) -> bool:
        return bool(self._asked or self._asked_by_name)

    def covers(self, topic: bytes) -> bool:
        """Tell whether the broker is going to send us what is published on a topic."""
        return self._subscribed.match(topic, 0, len(topic)) > 0

    def admits(self, topic: bytes) -> bool:
        """Tell whether the settings let a topic come down."""
        if topic.startswith((b"$SYS/", b"$admin")):
            return False
        if topic.startswith(b"$") or not self._settings.follow_subscriptions:
            return self._imports.match(topic)
        return not any(matches(each, topic) for each in self._excepted)

    def is_stale(self, arrived: MQTTMessage, topic: bytes) -> bool:
        """Tell whether the broker saved this up during an outage, for nobody durable."""
        if identifiers := getattr(arrived.properties, "SubscriptionIdentifier", None):
            is_live = any(each >> _SERIAL_BITS == self._epoch for each in identifiers)
        else:
            is_live = self._has_answered or not self._client.allowance.session_present
        return not (is_live or (self.covers(topic) and self._subscribed.hits[0] & _LASTING))

    def ask_for_retained(self, topic: bytes) -> None:
        """Have the broker send a topic's retained value, by subscribing to it for a moment."""
        self._asked_by_name[self._repeat(topic)] = topic

    def is_repeat(self, arrived: MQTTMessage) -> bool:
        """Tell whether this is a retained value that we asked for, and perhaps have already."""
        identifiers = getattr(arrived.properties, "SubscriptionIdentifier", None)
        is_asked_for = identifiers == [self._epoch << _SERIAL_BITS | _REPEAT]
        return bool(arrived.retain) and (is_asked_for or not self._client.mqtt5)

    def _granted_imports(self) -> list[bytes]:
        return [each for each in self._imported if _widen(each) not in self._refused]

    def _advertise_imports(self) -> None:
        imported = self._granted_imports()
        for compiled in imported:
            if not any(other != compiled and covers(other, compiled) for other in imported):
                self.advertise(compiled, DURABLE)

    def _repeat(self, wide: bytes, with_ours: bool = True) -> int:
        """Ask for retained values, marked so that they can be told from live messages."""
        client, text = self._client, self._text(wide)
        # With ours, as some brokers apply No Local to retained values too. Not for a new
        # filter though, as Mosquitto keeps the No Local that a subscription began with.
        identifier = self._epoch << _SERIAL_BITS | _REPEAT
        packet_id = client.subscribe(text, identifier, True, with_ours)
        if not self._levels.get(wide):
            client.unsubscribe(text)
        elif client.mqtt5:
            serial = _REPEAT + 1 + next(self._serials) % ((1 << _SERIAL_BITS) - _REPEAT - 1)
            client.subscribe(text, self._epoch << _SERIAL_BITS | serial, False)
        return packet_id

    def _note(self, wide: bytes, level: int) -> None:
        self._levels.put(wide, level)
        if level:
            self._subscribed.add(wide, 0, _LASTING * (level == DURABLE))
        else:
            self._subscribed.remove(wide, 0)

    def _withdraw(self, wide: bytes) -> None:
        if self._levels.get(wide):
            self._client.unsubscribe(self._text(wide))
            self._note(wide, 0)
            self.granted.discard(wide)
            self.on_withdrawn(wide)
            log.info("%s: unsubscribed from %s", self._settings.name, self._text(wide))

    def _text(self, wide: bytes) -> str:
        plain = wide.replace(_REST_OF_LEVEL, b"+").replace(_ANY_LEVELS, b"#")
        return self._settings.prefix + plain.decode()
