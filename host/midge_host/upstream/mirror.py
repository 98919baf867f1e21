"""Drops the copies of retained values that a broker deleted while the bridge was not listening.

MQTT says nothing of a value that is gone. So one that a subscription does not bring is asked for
by name, as brokers drop part of a long answer, and only a second silence is believed. This never
touches a value that the mesh published.
"""

from itertools import islice

from midge.forward import stamp
from midge.forward.interest import DIRECT
from midge.message import Message
from midge.topics.filters import is_exact, matches
from midge.topics.trie import Trie
from midge.upstream.client import Client

_SILENCE_MS = 2000
_ASKED_AT_ONCE = 200
_FEW = 8  # The services that lack subscription identifiers also allow few subscriptions.


class Mirror:
    """It lasts as long as one connection."""

    def __init__(self, client: Client) -> None:
        self._client, self._spool, self._clock = client, client.spool, client.node.clock
        self._granted = Trie()  # These filters are yet to be checked.
        self._heard: dict[bytes, None] = {}  # since then, by the broker's names for them
        self._missing: dict[bytes, None] = {}
        self._asked: dict[bytes, bool] = {}  # True once the broker has granted the question.
        self._subscribed: list[bytes] = []  # A broker may begin to send well after its SUBACK.
        self._arrivals, self._since = 0, self._clock.now
        for topic, checksum in [] if client.has_session else list(self._spool.heard.values.items()):
            self._spool.heard.put(topic, -abs(checksum))  # What it has forgotten, nobody deleted.

    def on_granted(self, remote: bytes) -> None:
        self._since = self._clock.now
        if remote in self._asked:
            self._asked[remote] = True
            return
        self._granted.add(remote, 0, 0)
        for topic in (
            [remote] if is_exact(remote) else [t for t in self._heard if matches(remote, t)]
        ):
            self._heard.pop(topic, None)

    def on_heard(self, message: Message) -> None:
        self._arrivals += 1
        if message.retain:
            self._missing.pop(message.topic, None)
            self._asked.pop(message.topic, None)
            if self._granted.count:
                self._heard[message.topic] = None

    def each_second(self) -> None:
        client, spool, subscriptions = self._client, self._spool, self._client.subscriptions
        is_busy = client.inbound.waiting or subscriptions.asked or subscriptions.due
        if is_busy or self._arrivals >= client.window:  # The broker may still have more to say.
            self._since, self._arrivals = self._clock.now, 0
        if self._clock.now - self._since < _SILENCE_MS:
            return
        self._since, self._arrivals = self._clock.now, 0
        for remote in [remote for remote, is_granted in self._asked.items() if is_granted]:
            self._delete(spool.translator.local_topic(remote))
        for topic, checksum in spool.heard.values.items() if self._granted.count else ():
            remote = spool.translator.remote_topic(topic)
            if (
                checksum > 0
                and remote not in self._heard
                and self._granted.match(remote, 0, len(remote))
            ):
                self._missing[remote] = None
        self._granted, self._heard = Trie(), {}
        for remote in self._subscribed:
            subscriptions.withdraw(remote)
        self._subscribed = list(
            islice(self._missing, _ASKED_AT_ONCE if client.has_identifiers else _FEW)
        )
        self._asked = dict.fromkeys(self._subscribed, False)
        for remote in self._subscribed:
            del self._missing[remote]
            spool.filters.put(remote, spool.filters.get(remote) or DIRECT)
            subscriptions.ask(remote)

    def _delete(self, topic: bytes) -> None:
        spool, inbound = self._spool, self._client.inbound
        local, orphans = spool.router.retainer.get(topic), spool.notes.table("orphan")
        if stamp.came_from(local, spool.hop) if local else orphans.get(topic):
            deletion = inbound.stamped(Message(topic, b"", 1, True))
            deletion.audience = None if local else []  # Then only the boards have had the value.
            inbound.take(deletion, 0)
        if not inbound.waiting:  # The notes are stored after the deletion.
            orphans.put(topic, 0)
            spool.heard.put(topic, 0)
