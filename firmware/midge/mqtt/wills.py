"""Wills: kept on flash while they may be needed, and never the last word on a device that is up.

A will on flash is a message, which one backlog for all of them keeps in flight. The client id is
no part of it unless there is a delay, so a device that returns under any id finds its record.
Of a long will, RAM keeps only an abridged form.

A will that is new since the start is written and erased at once. One that has been here before
belongs to a device that comes and goes, so its record follows a few seconds behind.

A birth message is the first that a client publishes to the topic of its will.
"""

from binascii import crc32
from struct import pack, unpack_from

from midge.compat import Callable, const
from midge.core.kinds import declare
from midge.core.node import Node
from midge.core.router import Router
from midge.errors import StoreError, StoreFull
from midge.message import Message
from midge.mqtt.session import Session
from midge.mqtt.wire import Reader, sized
from midge.store.backlog import Backlog

_KIND = declare(b"W", "wills", has_destinations=False)
_RETAIN = const(4)
_ABRIDGED = const(8)  # This flag keeps an abridged will from equalling a short one.
_USUAL_BYTES = const(192)  # A connection's own memory covers a packed will of this size.
_NEVER = const(0x3FFFFFFF)
_RETRY_SECONDS = const(60)
_LINGER_SECONDS = const(60)  # The record of a will that is often published stays so long.
_ROUNDING_SECONDS = const(2)
_KNOWN_MAX = const(64)
_OWN_BYTES = const(256)  # A usual will takes this much heap once its connection has gone.


def new_record(router: Router, kind: bytes) -> Backlog:
    """Return a durable backlog that has no destination. Raises StoreError."""
    record = router.store.catalog.create(router.new_id())
    try:
        router.store.define(record, kind, b"", b"", True)
    except Exception:
        router.abandon(record.id)
        raise
    return record


def _pack(message: Message, delay: int, user: bytes, client_id: bytes, flags: int = 0) -> bytes:
    flags |= message.qos | message.retain * _RETAIN
    head = sized(message.topic) + sized(client_id if delay else b"") + sized(user)
    head += sized(message.properties) + pack(">BIq", flags, delay, message.expiry)
    return head + message.payload


def _unpack(text: bytes) -> tuple[Message, int, bytes, bytes]:
    """Return the arguments of _pack()."""
    reader = Reader(memoryview(text))
    reader.end = len(text)
    topic, client_id, user, properties = [reader.binary() for _ in range(4)]
    flags, delay, expiry = unpack_from(">BIq", text, reader.take(13))
    message = Message(topic, reader.buffer[reader.at :], flags & 3, flags & _RETAIN > 0)
    message.properties, message.expiry = properties, expiry
    return message, delay, user, client_id


def _abridge(text: bytes) -> bytes:
    """Put a checksum in the place of a long will's properties and payload."""
    if len(text) <= _USUAL_BYTES:
        return text
    message, delay, user, client_id = _unpack(text)
    message.properties, message.payload = b"", pack(">II", crc32(text), len(text))
    return _pack(message, delay, user, client_id, _ABRIDGED)


class Will:
    # Times are in seconds of uptime.
    due_at = _NEVER  # This is set once the connection has ended.
    heard_at = 0  # The connection last spoke at this time or later.
    opened_at = 0  # The birth message sets this to _NEVER.
    replaced_at = -_NEVER  # The same device seems to have connected again at this time.
    store_at = 0
    is_abridged = False
    is_excused = False  # The broker closed the connection, so the client may well be up.
    is_known = False  # The same will has been here before, since the node started.

    def __init__(self, text: bytes, client_id: bytes) -> None:
        self.text = text
        self.client_id = client_id

    def is_on(self, topic: bytes) -> bool:
        text = self.text
        return len(topic) == text[0] << 8 | text[1] and text.startswith(topic, 2)


class Wills:
    # Given a user's name and a topic, this tells whether the rules still allow a will.
    allows: Callable[[bytes, bytes], bool] | None = None
    is_closing = False

    def __init__(self, node: Node, sessions: dict[bytes, Session]) -> None:
        self._node = node
        self._sessions = sessions
        self._records: dict[bytes, int] = {}  # It has sequence numbers by packed will.
        self._erase_at: dict[bytes, int] = {}  # No will needs these records.
        self._known: dict[int, bool] = {}  # By checksum, it tells whether a birth followed a will.
        self._wills: list[Will] = []
        self._backlog = (node.backlogs(_KIND) + [None])[0]
        if self._backlog is not None:
            self._recover(self._backlog)

    def _recover(self, backlog: Backlog) -> None:
        while backlog.unread():
            self._node.store.progress()
            if backlog.next(self._node.limits.turn_records, 0, False):
                seq = backlog.cursor.seq
                whole = self._read(seq)
                text = _abridge(whole)
                if not text or text in self._records:  # The record is damaged, or there twice.
                    backlog.release(seq)
                    continue
                _, delay, _, client_id = _unpack(text)
                will, session = Will(text, client_id), self._sessions.get(client_id)
                will.is_abridged = text is not whole
                will.due_at = 0 if session is None else session.left_at + delay + 1
                self._records[text] = seq
                self._wills.append(will)
        self._node.agenda.later(self.check_times)  # By then there are rules, links and callbacks.

    def make(self, message: Message, delay: int, user: bytes, client_id: bytes) -> Will:
        """Return a will for add(). Raises StoreError if it is long, and cannot be stored."""
        whole = _pack(message, delay, user, client_id)
        will = Will(_abridge(whole), client_id)
        if will.text is not whole:
            will.is_abridged = True
            if will.text not in self._records:
                self._erase_at[will.text] = 0  # The client may yet be refused.
                self._node.agenda.later(self.erase_records)
                self._write(will.text, whole)
        return will

    def add(self, will: Will) -> None:
        """Take the will of a client that has connected."""
        for other in self._wills[:]:
            if other.is_excused and other.text == will.text:
                self.cancel(other)  # The device is back under another id.
            elif other.due_at <= self._node.clock.uptime:
                self._publish(other)
        will.opened_at = self._node.clock.uptime
        will.is_known = crc32(will.text) >> 2 in self._known
        self._wills.append(will)
        self._erase_at.pop(will.text, 0)
        if will.is_known:
            will.store_at = self._node.clock.uptime + self._node.limits.lazy_seconds
        else:
            self._remember(will, False)
            self._store(will)

    def _awaits_birth(self, will: Will) -> bool:
        """Tell whether some subscriber may have had this will, and nothing since."""
        return not self._known.get(crc32(will.text) >> 2)

    def prepare_birth(self, will: Will, message: Message) -> bool:
        """Call before routing what a client publishes to the topic of its will.

        Returns False while the flash is failing: the will must get there ahead of the state that
        it is to correct.
        """
        is_awaited = self._awaits_birth(will)
        is_news = is_awaited or (message.retain and self._node.router.retainer.is_news(message))
        if is_news and not self._store(will):
            return False
        if is_awaited:
            message.is_last_try = not message.qos
            # At a lower QoS the birth could overtake the will, or miss a session that has the will.
            message.qos = max(1, message.qos, _unpack(will.text)[0].qos)
            self._remember(will, True)
        if will.opened_at != _NEVER:
            self._replace_older(will, message.topic)
            will.opened_at = _NEVER
        return True

    def _replace_older(self, will: Will, topic: bytes) -> None:
        """A device may be back under a new id long before its last connection times out."""
        for older in self._wills[: self._wills.index(will)]:
            if older.text == will.text:
                older.replaced_at = will.opened_at
            elif older.is_on(topic) and _unpack(older.text)[0].retain:
                # The wills may differ only by a date or id. That is less sure, so it needs silence.
                older.replaced_at = max(older.replaced_at, will.opened_at - 1)

    def leave(self, will: Will, silent_seconds: int, excused_seconds: int) -> None:
        """Start a will's delay. An excused client first has so long to come back."""
        if will not in self._wills:  # A lack of heap cut add() short, or has this repeated.
            return
        uptime, delay = self._node.clock.uptime, _unpack(will.text)[1]
        will.heard_at = uptime - (silent_seconds and silent_seconds + _ROUNDING_SECONDS)
        if excused_seconds and not will.is_excused and self._node.memory.spare() >= _OWN_BYTES:
            will.is_excused = True
            self._node.memory.lend(_OWN_BYTES)
        delay += excused_seconds * will.is_excused
        # Uptime counts whole seconds, so only a larger figure proves that a time has passed.
        will.due_at = min(uptime + delay + 1, _NEVER - 1) if delay else uptime
        if delay:
            self._store(will)
        else:
            self._publish(will)

    def on_return(self, client_id: bytes) -> None:
        for will in self._waiting_for(client_id):
            (self.cancel if will.due_at > self._node.clock.uptime else self._publish)(will)

    def on_session_end(self, client_id: bytes) -> None:
        for will in self._waiting_for(client_id):
            if not will.is_excused:
                self._publish(will)

    def cancel(self, will: Will) -> None:
        self._drop(will, self._node.limits.lazy_seconds)

    def check_times(self) -> None:
        uptime = self._node.clock.uptime
        for will in self._wills[:]:
            if will.due_at <= uptime:
                self._publish(will)
            elif will.store_at <= uptime:
                self._store(will)
        self.erase_records()

    def erase_records(self) -> None:
        router = self._node.router
        for text, erase_at in list(self._erase_at.items()):
            if erase_at <= router.clock.uptime or self.is_closing:
                # A retained will at QoS 0 must get to flash first.
                router.retainer.flush(self.is_closing)
                if router.retainer.waiting:
                    return  # The wear budget or the flash will allow that later.
                if self._backlog is not None and text in self._records:
                    self._backlog.release(self._records[text])
                    del self._records[text]
                del self._erase_at[text]

    def _waiting_for(self, client_id: bytes) -> list[Will]:
        return [w for w in self._wills if w.client_id == client_id and w.due_at < _NEVER]

    def _remember(self, will: Will, has_birth: bool) -> None:
        key = crc32(will.text) >> 2  # Thirty bits need no heap on a board.
        if key not in self._known and len(self._known) >= _KNOWN_MAX:
            self._known.clear()  # Forgetting costs only some writes.
        self._known[key] = has_birth

    def _store(self, will: Will) -> bool:
        """Put a will on flash, or plan to try again. Return False if the flash is failing."""
        node = self._node
        try:
            if will.text not in self._records:
                self._write(will.text, will.text)
            will.store_at = _NEVER
        except StoreFull:
            will.store_at = node.clock.uptime + _RETRY_SECONDS
            node.monitor.blame("refused/will_storage", will.client_id, _unpack(will.text)[0].topic)
        except StoreError:
            will.store_at = 0
            return False
        return True

    def _write(self, text: bytes, whole: bytes) -> None:
        store, message = self._node.store, Message(b"$will", whole, 1)
        backlog = self._backlog = self._backlog or new_record(self._node.router, _KIND)
        if backlog.count >= store.record_bytes() // 8:
            raise StoreFull  # The backlog's state has to list every will in one record.
        size = backlog.size
        # A table keeps the room of a deleted key, so nothing needs heap once the will is stored.
        backlog.flight[0] = self._records[text] = 0
        del backlog.flight[0], self._records[text]
        store.add(message, {backlog: 1})
        backlog.flight[message.seq] = backlog.size - size
        self._records[text] = message.seq

    def _read(self, seq: int) -> bytes:
        """Return a packed will from the flash, or nothing if that is damaged."""
        message = self._node.store.message_at(seq)
        if not message:
            return b""
        whole = self._node.store.payload(message)
        return whole if len(whole) == message.size else b""

    def _publish(self, will: Will) -> None:
        whole = self._read(self._records.get(will.text, 0)) if will.is_abridged else will.text
        if not whole:
            return self._drop(will, 0)
        message, _, user, _ = _unpack(whole)
        if self.allows and not self.allows(user, message.topic):
            self._node.monitor.blame("refused/forbidden", will.client_id, message.topic)
        elif will.replaced_at < will.heard_at:
            message.is_last_try = True
            self._node.router.route(message, self._sessions.get(will.client_id))
            for other in self._wills:
                if other.is_on(message.topic) and not self._awaits_birth(other):
                    self._remember(other, False)
            if message.retain and not self._clear_state(message):
                return  # The flash is failing, so the next second tries again.
        self._drop(will, _LINGER_SECONDS)

    def _clear_state(self, message: Message) -> bool:
        """Leave no retained value, if there was no room for the will to replace it."""
        router = self._node.router
        state = router.retainer.get(message.topic)
        is_will = state and (state.first_chunk or state.payload == message.payload)
        if state and not (is_will and state.size == message.size):
            try:
                router.store.add(Message(message.topic, b"", 1, True), {}, True)
            except StoreError:
                return False
            router.retainer.set_value(message, False)
        return True

    def _drop(self, will: Will, linger_seconds: int) -> None:
        node, text = self._node, will.text
        if will not in self._wills:  # A lack of heap has made its caller start again.
            return
        if text in self._records and sum(other.text == text for other in self._wills) == 1:
            node.agenda.later(self.erase_records)  # It waits, as a takeover may want the record.
            self._erase_at[text] = node.clock.uptime + linger_seconds * will.is_known
        self._wills.remove(will)
        node.memory.repay(_OWN_BYTES * will.is_excused)
