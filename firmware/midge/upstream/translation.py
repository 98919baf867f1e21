"""How topics, filters and messages look on either side of an upstream connection."""

import time
from binascii import crc32

from midge.clock import EPOCH
from midge.compat import Any, Callable, const
from midge.core.node import Node
from midge.forward import stamp
from midge.forward.forwarder import GAP
from midge.message import Message, user_property
from midge.mqtt.wire import sized
from midge.topics.covers import covers
from midge.topics.filters import EITHER, compile_filter
from midge.topics.trie import Trie

_OWN_LEVELS = const((b"$SYS/", b"$vpn/", b"$inbox/"))  # Other $ topics are the broker's own.
_SEAL = const(b"\x26\0\5midge")
_YEAR_2000 = const(946684800)  # An ESP32 counts seconds from then.


def matcher(texts: list[str]) -> Callable[[bytes], bool]:
    """Return whether a topic matches a list of filters from the settings, exceptions included."""
    trie = Trie()
    for text in texts:
        trie.add(compile_filter(text.encode(), EITHER), 0, 0)
    return lambda topic: bool(texts and trie.match(topic, 0, len(topic)))


def _replace_start(topic: bytes, rules: list[tuple[bytes, bytes]]) -> bytes:
    for old, new in rules:
        if topic.startswith(old):
            return topic if old == new else new + topic[len(old) :]
    return b""


def _within(levels: list[bytes], prefix: bytes) -> list[bytes]:
    """Return the levels of a filter that follow a prefix; none if it matches nothing there."""
    start = prefix.split(b"/")[:-1]
    for place, level in enumerate(levels[: len(start)]):
        is_wild = level >= b"\xfc" and (place > 0 or prefix[:1] != b"$")
        if not (is_wild or level == start[place]):
            return []
        if level == b"\xfd":
            return [level]
    return levels[len(start) :]


def _time_property(date: int) -> bytes:
    moment = time.gmtime(EPOCH + date - (time.gmtime(0)[0] == 2000) * _YEAR_2000)[:6]
    return user_property(b"time", ("%04d-%02d-%02dT%02d:%02d:%02dZ" % moment).encode())


class Translator:
    # Many messages in a row differ only in their number. This has the rest of the last stamp,
    # and the properties that go before and after the number.
    _spelled: tuple[object, bytes, bytes] = (None, b"", b"")
    history_prefix = b""  # Only the preset has one.

    def __init__(self, node: Node, settings: dict[str, Any], identity: int) -> None:
        self.node, self.identity = node, identity
        rules = {b"": settings["prefix"].encode()}
        for text in settings["export"] + settings["import"] if settings["prefix"] else ():
            level = text.encode().split(b"/")[0] + b"/"
            if level[:1] == b"$" and level not in _OWN_LEVELS:
                rules[level] = level
        for rule in settings["rewrite"]:
            rules[rule["local"].encode()] = rule["remote"].encode()
        # The longest prefix is tried first.
        self._upward = sorted(rules.items(), reverse=True)
        self._downward = sorted([(remote, local) for local, remote in rules.items()], reverse=True)
        if "preset" in settings:
            self.history_prefix = settings["history_prefix"].encode()
            self._history_after = settings["history_after"]
            self.is_state = matcher(settings["state"])

    def remote_topic(self, topic: bytes) -> bytes:
        if topic.startswith(GAP):
            topic = b"midge/" + topic[len(GAP) :] + b"/gap"
        return _replace_start(topic, self._upward)

    def local_topic(self, remote: bytes) -> bytes:
        """Return the topic that would go up as this one, or nothing."""
        topic = _replace_start(remote, self._downward)
        return topic if _replace_start(topic, self._upward) == remote else b""

    def remote_filters(self, compiled: bytes) -> list[bytes]:
        """Return the compiled filters that bring down all that a filter matches."""
        # MQTT has no `abc*`, so that asks for the whole level.
        levels = [b"\xfc" if level[-1:] == b"\xfc" else level for level in compiled.split(b"/")]
        found = []
        for local, remote in self._upward:
            if rest := _within(levels, local):
                found.append(remote + b"/".join(rest))
                if compiled.startswith(local):
                    break
        return [f for f in found if not any(wide != f and covers(wide, f) for wide in found)]

    def checksum(self, message: Message, start: int = 0) -> int:
        """Return a small number for a payload, and 0 only for an empty one."""
        if message.first_chunk > 0:
            for piece in self.node.store.chunks(message):
                start = crc32(piece, start)
        return message.size and crc32(message.payload, start) >> 2 | 1

    def digest(self, message: Message) -> bytes:
        """Return what tells a message of ours again, given as the broker has it."""
        start = crc32(message.topic, self.identity)
        return ("%08x" % (self.checksum(message, start) or start)).encode()

    def seal(self, message: Message) -> bytes:
        """Return the user property that marks a message as ours.

        No Local is not enough: it lets a retained copy back in, and one that went round by way of
        another upstream. The digest keeps a reply that copies our properties from being mistaken.
        """
        return _SEAL + sized(self.digest(message))

    def is_ours(self, message: Message) -> bool:
        return _SEAL in message.properties and self.seal(message) in message.properties

    def has_been_up(self, message: Message) -> bool:
        """Tell whether we sent this up before, and a broker has published it back to us."""
        topic = rest = message.topic
        try:
            while rest and _SEAL in message.properties and not self.is_ours(message):
                message.topic = rest = rest.partition(b"/")[2]  # The broker may have a prefix.
            return bool(rest) and self.is_ours(message)
        finally:
            message.topic = topic

    def upward(self, message: Message, is_state: bool) -> Message:
        """Return a new message for the broker. A state is a topic's value, sent out of turn."""
        is_history = self.history_prefix and not is_state and self.is_history(message)
        topic = self.remote_topic((self.history_prefix if is_history else b"") + message.topic)
        sent = Message(topic, message.payload, message.qos and 1)
        # AWS IoT hangs up on a retained message for one of its own topics.
        sent.retain = message.retain and not (is_history or topic.startswith(b"$aws/"))
        sent.properties = message.properties
        if message.expiry >= 0:
            sent.expiry = max(1, message.expiry - message.age)
        if message.first_chunk:
            sent.size, sent.first_chunk, sent.seq = message.size, message.first_chunk, message.seq
        return sent

    def is_history(self, message: Message) -> bool:
        """Tell whether the preset keeps a message from its own topic. Only state arrives late."""
        return not (message.retain or self.is_state(message.topic)) and self.is_old(message)

    def is_old(self, message: Message) -> bool:
        """A message of unknown age is old. Without a date, only this start's ages are known."""
        clock = self.node.clock
        boot, uptime, date, _, route = stamp.read(message, clock)
        age = self._history_after + 1
        if date and clock.date():
            age = clock.date() - date
        elif boot == clock.boot and route[:1] in (b"", stamp.UPSTREAM):
            age = clock.uptime - uptime
        return bool(age > self._history_after) and not message.topic.startswith(GAP)

    def whole(self, message: Message) -> Message:
        """Return a copy that holds all of its payload, and stays valid whatever the store does."""
        copy = Message(message.topic, self.node.store.payload(message), message.qos, message.retain)
        copy.properties, copy.expiry, copy.stamp = message.properties, message.expiry, message.stamp
        return copy

    def downward(self, message: Message) -> Message:
        """Return what to route for a message from the broker, which has its local topic by now."""
        return message

    def stamp_properties(self, message: Message) -> bytes:
        """Return where and when a message began. Only a Guaranteed message has a number."""
        boot, uptime, date, seq, route = stamp.read(message, self.node.clock)
        source = boot, uptime, date, route
        if source != self._spelled[0]:
            before = (
                user_property(b"origin", route or self.node.name.encode())
                + user_property(b"boot", ("%08x" % boot).encode())
                + user_property(b"uptime", str(uptime).encode())
            )
            self._spelled = source, before, _time_property(date) if date else b""
        number = user_property(b"seq", str(seq).encode()) if seq and message.qos else b""
        return self._spelled[1] + number + self._spelled[2]
