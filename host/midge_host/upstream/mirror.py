"""Finds the retained values that a broker deleted while the bridge was not listening.

MQTT says nothing of a value that is gone. So one that a subscription does not bring is asked for
by name, as brokers drop part of a long answer, and only a second silence is believed.
"""

from binascii import crc32
from collections.abc import Iterator
from itertools import islice

from midge.compat import ticks_diff
from midge.message import Message
from midge.topics.filters import matches
from midge_host.upstream.memory import Notes
from midge_host.upstream.own_retained import OwnRetained
from midge_host.upstream.subscriptions import ASKED_AT_ONCE, Subscriptions
from midge_host.upstream.translation import Filters

_SILENCE_MS = 2000


class Mirror:
    def __init__(
        self, topics: Notes, ours: OwnRetained, subscriptions: Subscriptions, window: int, now: int
    ) -> None:
        self._topics = topics  # checksums of the values that the broker gave us in this session
        self._ours = ours
        self._subscriptions = subscriptions
        self._window = window
        self._heard: set[bytes] = set()  # since the subscriptions that are yet to be checked
        self._missing: set[bytes] = set()
        self._asked: set[bytes] = set()
        self._arrivals = 0
        self._since = now
        subscriptions.on_withdrawn = self._on_withdrawn

    def _on_withdrawn(self, wide: bytes) -> None:
        """What was heard through a filter says nothing about its next subscription."""
        covers = self._subscriptions.covers
        self._heard = {each for each in self._heard if covers(each) or not matches(wide, each)}

    def count_arrival(self) -> None:
        self._arrivals += 1

    def note(self, theirs: Message) -> bool:
        """Take a retained value or deletion from the broker. Return whether it has changed."""
        topic, checksum = theirs.topic, theirs.size and crc32(theirs.payload) + 1
        is_changed = checksum != self._topics.get(topic)
        self._topics.put(topic, checksum)
        self.hear(topic)
        return is_changed

    def hear(self, topic: bytes) -> None:
        """The broker has said what it holds for a topic, so that one is not missing."""
        self._missing.discard(topic)
        self._asked.discard(topic)
        if self._subscriptions.granted:
            self._heard.add(topic)

    def forget(self, topic: bytes) -> None:
        """The broker has our value for this topic, or none."""
        self._topics.put(topic, 0)
        self.hear(topic)

    def deleted(self, now: int, is_backed_up: bool) -> Iterator[bytes]:
        """Yield the topics that have turned out to be gone. Call it every second or so."""
        subscriptions = self._subscriptions
        # The broker may still have more to say.
        if is_backed_up or subscriptions.is_asking or self._arrivals >= self._window:
            self._since, self._arrivals = now, 0
        if ticks_diff(now, self._since) < _SILENCE_MS:
            return
        self._since, self._arrivals = now, 0
        self._ours.on_silence()
        yield from self._asked & subscriptions.granted_by_name
        subscriptions.granted_by_name.clear()
        if subscriptions.granted:
            answered = Filters.of(subscriptions.granted)
            unheard = (
                self._topics.values.keys() | self._ours.confirmed.values.keys()
            ) - self._heard
            self._missing.update(filter(answered.match, unheard))
        subscriptions.granted.clear()
        self._heard.clear()
        self._asked = set(islice(self._missing, ASKED_AT_ONCE))
        self._missing -= self._asked
        for topic in self._asked:
            subscriptions.ask_for_retained(topic)
