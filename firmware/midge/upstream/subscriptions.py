"""Keeps one connection's subscriptions equal to the imports and what the mesh is interested in.

Filters here are compiled, and have the broker's prefixes unless they are called local.
"""

from struct import pack

from midge.clock import random_id
from midge.compat import const
from midge.errors import quoted
from midge.forward.interest import DURABLE, is_anchored
from midge.mqtt.wire import SUBSCRIPTION_ID, packet, sized, varint
from midge.topics.covers import covers
from midge.topics.filters import filter_text, is_exact, is_exception, matches
from midge.topics.trie import Trie
from midge.upstream.dialogue import Dialogue, reason_text
from midge.upstream.notes import Table, TopicTable
from midge.upstream.spool import Spool
from midge.upstream.suspects import Suspect

_SERIAL_BITS = const(14)  # of a subscription identifier; the others tell connections apart
_SERIALS = const(0x3FFE)
_REPEAT = const(1)  # This serial lasts only until the broker has sent its retained values.
_OPTIONS = const(0x0D)  # QoS 1, No Local, Retain As Published
_NO_RETAINED = const(0x20)
_ASKED_MAX = const(16)
_PINGS_MAX = const(8)  # A broker that answers so many, and no SUBSCRIBE, is not going to.
_FORGET_SECONDS = const(120)  # A suspect that is still wanted has been tried again by then.
_REPEATS_SECONDS = const(10)  # Without identifiers, retained values may follow a SUBACK so late.


class Subscriptions:
    _has_seen_every_filter = False
    _retry_at = _repeats_until = _serial = _pings = 0

    def __init__(self, spool: Spool, dialogue: Dialogue) -> None:
        self._spool, self._dialogue, self._clock = spool, dialogue, spool.node.clock
        self._suspects = spool.filter_suspects
        self._wanted: dict[bytes, dict[bytes, int]] = {}  # Each serves local filters, at levels.
        self._unmentioned: dict[bytes, None] = {}  # The pass has yet to name these local filters.
        self._unwanted: dict[bytes, None] = {}  # These stay until their replacements are granted.
        self.due: list[bytes] = []  # These are to be asked for.
        self.asked: dict[int, bytes] = {}  # by packet id
        self.is_alone = False  # A suspect has been asked for, so nothing else may be sent.
        # This counts how often each retained value has just come.
        self._repeats = TopicTable(Table("", None), Table("", None))
        self._resumes = self._clock.uptime < spool.resumes_until
        # A filter that may end the connection waits, so that the spool gets its turn.
        self._held_until = self._clock.uptime + 1
        if not self._resumes:
            spool.epoch = random_id() % _SERIALS + 1
        if not dialogue.has_session:
            spool.filters.clear()
        self._subscribed = Trie()  # It has the spool's filters again, for matching.
        for remote, level in spool.filters.values.items():
            self._note(remote, level)
        self._advertise_imports()

    def wants(self, local: bytes) -> bool:
        """A filter that starts with a wildcard could draw down a whole broker, so it stays here."""
        follows = self._spool.settings["follow_subscriptions"] and is_anchored(local)
        is_imported = any(covers(each, local) for each in self._imports())
        return bool(follows) and not is_imported and self._is_allowed(local)

    def advertise(self, local: bytes, level: int) -> None:
        self._unmentioned.pop(local, None)
        for remote in self._spool.translator.remote_filters(local):
            is_new = remote not in self._wanted and remote not in self._unwanted
            served = self._wanted.setdefault(remote, {})
            served[local] = level
            if not level:
                del served[local]
            if not served:
                del self._wanted[remote]
                if not is_new:
                    self._unwanted[remote] = None
                continue
            self._unwanted.pop(remote, None)
            self._note(remote, max(served.values()))
            if is_new:  # Even if the session has it, as an outage hides retained changes.
                self.ask(remote)

    def mark_pass(self, done: bool) -> None:
        for local in list(self._unmentioned) if done else ():
            self.advertise(local, 0)
        served = [] if done else [local for each in self._wanted.values() for local in each]
        self._unmentioned = {local: None for local in served if local not in self._imports()}
        self._has_seen_every_filter = done

    def ask(self, remote: bytes) -> None:
        """Have a filter's retained values sent. It stays subscribed only if it is wanted."""
        if remote not in self.due and not self._suspects.is_aside(remote):
            self.due.append(remote)
            self._dialogue.node.agenda.wake(self._dialogue)

    def ask_again(self, local: bytes) -> None:
        """Have the retained values sent again that match a filter, or all if it is empty."""
        if local and is_exact(local):
            if self.covers(remote := self._spool.translator.remote_topic(local)):
                self.ask(remote)
        else:
            for remote in self._wanted:
                if remote not in self.asked.values():
                    self.ask(remote)

    def send_due(self, is_quiet: bool) -> bool:
        """Ask for what is due. Return whether messages have to wait behind a filter."""
        for remote in list(self.due):
            suspect = self._suspects.find(remote)
            if suspect and suspect.strikes and self._clock.uptime < self._held_until:
                continue
            is_busy = self.asked or not (is_quiet and self._dialogue.pongs)
            if self.is_alone or len(self.asked) >= _ASKED_MAX or (suspect and is_busy):
                return True
            self.due.remove(remote)
            text = filter_text(remote)
            if min(text) < 0x20 or b"\x7f" in text:  # 1.5.4
                self._set_aside(remote, "it has a control character")
            else:
                self.is_alone = suspect is not None
                self._subscribe(remote, text)
        return self.is_alone

    def withdraw_unwanted(self) -> None:
        """Call it when all changes have been advertised. A wider filter may yet be refused."""
        if not (self.asked or self.due):
            for remote in self._spool.filters.values if self._has_seen_every_filter else ():
                if remote not in self._wanted:
                    self._unwanted[remote] = None
            self._has_seen_every_filter = False
            while self._unwanted:
                remote = self._unwanted.popitem()[0]
                if self.withdraw(remote):
                    self._spool.tell("unsubscribed from " + filter_text(remote).decode())

    def withdraw(self, remote: bytes) -> bool:
        """Unsubscribe, unless a filter is wanted. Return whether that was done."""
        is_due = remote not in self._wanted and self._spool.filters.get(remote) > 0
        if is_due:
            self._note(remote, 0)
            self._send(0xA2, 0, sized(filter_text(remote)))
        return is_due

    def on_answer(self, packet_id: int, reason: int) -> None:
        if remote := self.asked.pop(packet_id, b""):
            self.is_alone, self._repeats_until = False, self._clock.uptime + _REPEATS_SECONDS
            self._pings = 0
            if reason >= 0x80:
                return self._set_aside(remote, reason_text(reason))
            self._suspects.known.pop(remote, None)
            self._spool.on_granted(remote)
            if remote in self._wanted:
                self._spool.tell("subscribed to " + filter_text(remote).decode())

    def on_hang_up(self) -> None:
        for remote in self.asked.values():
            suspect = self._suspect(remote)
            if self.is_alone:
                self._dialogue.has_progressed = True
                suspect.strikes += 1
                if suspect.strikes > 1:
                    self._set_aside(remote, "it hangs up on that, or ignores it")

    def each_second(self) -> None:
        dialogue = self._dialogue
        if self.asked and dialogue.pings == dialogue.pongs:
            self._pings += 1
            if self._pings > _PINGS_MAX:
                dialogue.end("it left a subscription unanswered", False)
            elif self._pings > 1:
                dialogue.ping()
        if self._clock.uptime > self._repeats_until:
            self._repeats.clear()
        if 0 < self._retry_at <= self._clock.uptime:
            self._retry_at = 0
            self._reconsider()

    def covers(self, topic: bytes) -> bool:
        """Tell whether the broker is going to send us what is published on a topic."""
        return self._subscribed.match(topic, 0, len(topic)) > 0

    def is_stale(self, topic: bytes, identifier: int) -> bool:
        """Tell whether the broker saved a message up during an outage, for nobody durable."""
        if identifier:
            is_live = identifier >> _SERIAL_BITS == self._spool.epoch
        else:
            is_live = bool(self._resumes or self._dialogue.pongs or not self._dialogue.has_session)
        return not (is_live or (self.covers(topic) and self._subscribed.hits[0] & 1))

    def is_repeat(self, topic: bytes, identifier: int) -> bool:
        """Tell whether a retained value comes because we subscribed, and so may be an old one."""
        if identifier or self._dialogue.version < 5:
            return not identifier or identifier & (1 << _SERIAL_BITS) - 1 == _REPEAT
        if not self.asked and self._clock.uptime > self._repeats_until:
            return False
        # Each filter brings it once, or twice if it was asked for again. A live one is any more.
        count = self._repeats.get(topic) + 1
        if count > 1 and count > sum([matches(each, topic) for each in self._wanted]):
            return False
        self._repeats.put(topic, count)
        if self._repeats.get(topic):  # Otherwise live values could keep this up for ever.
            self._repeats_until = self._clock.uptime + _REPEATS_SECONDS
        return True

    def _imports(self) -> list[bytes]:
        imports = self._spool.unasked or ()
        return [local for local in imports if not is_exception(local) and self._is_allowed(local)]

    def _is_allowed(self, local: bytes) -> bool:
        for remote in self._spool.translator.remote_filters(local) if self._suspects.known else ():
            if self._suspects.is_aside(remote):
                until = self._suspects.known[remote].until
                self._retry_at = min(self._retry_at or until, until)
                return False
        return True

    def _advertise_imports(self) -> None:
        imports = self._imports()
        for local in imports:
            if not any(other != local and covers(other, local) for other in imports):
                self.advertise(local, DURABLE)

    def _reconsider(self) -> None:
        """A filter has been set aside or may be tried again, and may stand for narrower ones."""
        self._advertise_imports()
        if self._spool.interest:
            self._spool.interest.changed(b"")

    def _suspect(self, remote: bytes) -> Suspect:
        """Clients may never use a filter twice, so old suspects are forgotten."""
        suspect, known = self._suspects.suspect(remote), self._suspects.known
        suspect.due = uptime = self._clock.uptime
        for old in [each for each in known if known[each].due < uptime - _FORGET_SECONDS]:
            del known[old]
        return suspect

    def _set_aside(self, remote: bytes, why: str) -> None:
        self._suspects.convict(self._suspect(remote))
        text = "may not subscribe to %s (%s), so that is set aside"
        self._spool.report("filter_refused", text % (quoted(filter_text(remote))[1:-1], why))
        self._note(remote, 0)
        if self._wanted.pop(remote, None):
            self._reconsider()

    def _subscribe(self, remote: bytes, text: bytes) -> None:
        """Identifiers mark the retained values, so that they can be told from live messages."""
        dialogue, first = self._dialogue, self._spool.epoch << _SERIAL_BITS
        options = _OPTIONS if dialogue.version == 5 else 1
        self._repeats.clear()
        self.asked[self._send(0x82, first | _REPEAT, sized(text) + pack("B", options))] = remote
        if not self._spool.filters.get(remote):
            self._send(0xA2, 0, sized(text))
        elif dialogue.has_identifiers:
            self._serial = (self._serial + 1) % _SERIALS
            identifier = first | _REPEAT + 1 + self._serial
            self._send(0x82, identifier, sized(text) + pack("B", options | _NO_RETAINED))

    def _send(self, first: int, identifier: int, body: bytes) -> int:
        dialogue, properties = self._dialogue, b""
        if identifier and dialogue.has_identifiers:
            properties = pack("B", SUBSCRIPTION_ID) + varint(identifier)
        if dialogue.version == 5:
            body = varint(len(properties)) + properties + body
        packet_id = dialogue.next_packet_id()
        dialogue.send(packet(first, pack(">H", packet_id) + body))
        return packet_id

    def _note(self, remote: bytes, level: int) -> None:
        self._spool.filters.put(remote, level)
        if level:
            self._subscribed.add(remote, 0, int(level == DURABLE))
        else:
            self._subscribed.remove(remote, 0)
