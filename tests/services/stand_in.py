"""Stands in front of Mosquitto and holds a client to a service's limits, one rule to a field.

It shares no code with the broker. Mosquitto still does the routing, the sessions and retaining.
"""

import asyncio
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, replace
from struct import pack, unpack_from

from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from tools.kit import packets
from tools.kit.packets import CONNACK, DISCONNECT, PUBACK, PUBLISH, SUBACK
from tools.kit.processes import free_port

CONNECT, SUBSCRIBE, UNSUBSCRIBE, PINGREQ = 1, 8, 10, 12
_ANY = 0xFFFF
_QUOTA_EXCEEDED = b"\x97"


@dataclass(frozen=True)
class Rules:
    """Unless its comment says otherwise, breaking a rule closes the connection without a word."""

    # An MQTT 5 client is told these in the CONNACK.
    qos: int = 2
    has_retain: bool = True
    has_subscription_ids: bool = True
    packet_bytes: int = 1 << 27
    in_flight: int = _ANY
    keepalive: int = _ANY
    session_seconds: int = 0xFFFFFFFF  # A client that asks for more gets this.

    # No client is told these.
    topic_bytes: int = _ANY
    levels: int = _ANY
    forbidden: tuple[bytes, ...] = ()  # the starts of topics and filters
    retains_reserved: bool = True  # on topics that start with $
    filters_in_packet: int = _ANY
    subscriptions: int = _ANY
    refuses_subscriptions: bool = False  # One too many is refused in the SUBACK.
    client_id_bytes: int = _ANY  # A longer one is refused in the CONNACK.
    has_wills: bool = True  # A will is refused in the CONNACK.
    seconds_between_connects: float = 0
    takes_bad_news: bool = True  # a PUBACK that is a refusal
    publishes_a_second: int = _ANY
    beyond_rate: str = "hang up"  # or "refuse", or "discard" with no answer

    # These are habits, which a client cannot break.
    heeds_options: bool = True  # No Local, Retain As Published and Retain Handling
    wildcards_get_retained: bool = True
    acknowledges_in_order: bool = True

    # These are troubles.
    is_up: bool = True
    is_full: bool = False  # Every PUBLISH closes the connection.
    cut_after_bytes: int = 1 << 60


class Breach(Exception):
    """The client has broken the rule that this names."""


class StandIn:
    def __init__(self, broker, rules):
        self.rules, self.broker = rules, broker
        self.breaches = Counter()
        self.connected_at = []
        self.filters = set()  # those of the one client's session
        self.pings = 0
        port = free_port()
        self.url = f"mqtt://127.0.0.1:{port}"
        self._conversations = set()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", port)
        )
        self.beats = deque(maxlen=3)  # What is being read now arrived after the oldest of these.
        self._beat()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def change(self, **rules):
        self.rules = replace(self.rules, **rules)

    def go_down(self):
        self.change(is_up=False)
        asyncio.run_coroutine_threadsafe(self._cut(), self._loop).result()

    def come_up(self):
        self.change(is_up=True)

    def _beat(self):
        self.beats.append(time.monotonic())
        self._loop.call_later(0.01, self._beat)

    async def _cut(self):
        for task in self._conversations:
            task.cancel()
        await asyncio.gather(*self._conversations, return_exceptions=True)

    async def _serve(self, from_client, to_client):
        self._conversations.add(asyncio.current_task())
        writers, directions = [to_client], []
        with suppress(OSError, asyncio.CancelledError):
            if self.rules.is_up:
                from_broker, to_broker = await asyncio.open_connection(
                    "127.0.0.1", self.broker.port
                )
                writers.append(to_broker)
                talk = Conversation(self, to_client, to_broker)
                ways = (from_client, talk.on_client_packet), (from_broker, talk.on_broker_packet)
                directions = [asyncio.create_task(self._read(*way)) for way in ways]
                await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
        for task in directions:
            task.cancel()
        for writer in writers:
            writer.close()
        self._conversations.discard(asyncio.current_task())

    async def _read(self, reader, on_packet):
        rest = b""
        try:
            while data := await reader.read(1 << 16):
                found, rest = packets.split(rest + data)
                for first, body in found:
                    on_packet(first, body)
        except Breach as breach:
            self.breaches[str(breach)] += 1
            await asyncio.sleep(0.05)  # The answers to what came before are already on their way.
        except OSError:
            pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.go_down()
        self._loop.call_soon_threadsafe(self._server.close)
        self._loop.call_soon_threadsafe(self._loop.stop)


class Conversation:
    """One connection. Each packet is checked, perhaps changed, and passed on."""

    def __init__(self, stand_in, to_client, to_broker):
        self._stand_in, self._to_client, self._to_broker = stand_in, to_client, to_broker
        self._version = self._keepalive = self._bytes = 0
        self._unanswered, self._asked_for = set(), set()
        self._published_at = deque()
        self._held = b""  # a PUBACK that waits to be overtaken

    @property
    def _rules(self):
        return self._stand_in.rules

    def on_client_packet(self, first, body):
        self._bytes += len(body)
        _require(self._bytes <= self._rules.cut_after_bytes, "cut_after_bytes")
        _require(len(packets.frame(first, body)) <= self._rules.packet_bytes, "packet_bytes")
        kind = first >> 4
        if kind == CONNECT:
            self._check_connect(body)
        elif kind == PUBLISH:
            body = body if self._takes(packets.Delivery(self._version, first, body)) else None
        elif kind == SUBSCRIBE:
            body = self._checked_subscribe(body)
        elif kind == UNSUBSCRIBE:
            _, at = self._properties(PacketTypes.UNSUBSCRIBE, body, 2)
            self._stand_in.filters -= {text for text, _ in _filters(body[at:], 0)}
        elif kind == PINGREQ:
            self._stand_in.pings += 1
        elif kind == PUBACK:
            _require(self._rules.takes_bad_news or body[2:3] < b"\x80", "takes_bad_news")
        if body is not None:
            self._to_broker.write(packets.frame(first, body))

    def on_broker_packet(self, first, body):
        kind, rules = first >> 4, self._rules
        if kind == CONNACK:
            if not body[0]:
                self._stand_in.filters.clear()
            body = body[:2] + (self._told_limits() if self._version == 5 else b"")
        elif kind == PUBLISH and first & 1 and not rules.wildcards_get_retained:
            delivery = packets.Delivery(self._version, first, body)
            if delivery.topic not in self._asked_for:
                return self._to_broker.write(delivery.answer())
        elif kind == PUBACK:
            self._unanswered.discard(packets.packet_id_of(body))
            if not (rules.acknowledges_in_order or self._held):
                self._held = packets.frame(first, body)
                return asyncio.get_running_loop().call_later(0.02, self._send_held)
        self._to_client.write(packets.frame(first, body))
        if kind in (PUBACK, DISCONNECT):
            self._send_held()

    def _send_held(self):
        held, self._held = self._held, b""
        self._to_client.write(held)

    def _check_connect(self, body):
        rules, times = self._rules, self._stand_in.connected_at
        self._version, flags, self._keepalive = unpack_from(">BBH", body, 6)
        is_soon = bool(times) and time.monotonic() - times[-1] < rules.seconds_between_connects
        _require(not is_soon, "seconds_between_connects")
        times.append(time.monotonic())
        _require(self._version == 5 or self._keepalive <= rules.keepalive, "keepalive")
        _, at = self._properties(PacketTypes.CONNECT, body, 10)
        if unpack_from(">H", body, at)[0] > rules.client_id_bytes:
            self._refuse(b"\x85", b"\x02", "client_id_bytes")
        if flags & 0x04 and not rules.has_wills:
            self._refuse(b"\x83", None, "has_wills")
        if flags & 0x20 and not rules.has_retain:
            self._refuse(b"\x9a", None, "has_retain")

    def _refuse(self, reason, reason_in_311, rule):
        if self._version == 5:
            self._to_client.write(packets.frame(CONNACK << 4, b"\0" + reason + b"\0"))
        elif reason_in_311:
            self._to_client.write(packets.frame(CONNACK << 4, b"\0" + reason_in_311))
        raise Breach(rule)

    def _told_limits(self):
        rules = self._rules
        told = pack(">BHBI", 0x21, rules.in_flight, 0x27, rules.packet_bytes)
        told += pack(">BI", 0x11, rules.session_seconds)
        told += bytes([0x25, rules.has_retain, 0x29, rules.has_subscription_ids])
        told += bytes([0x24, rules.qos]) * (rules.qos < 2)
        told += pack(">BH", 0x13, rules.keepalive) * (self._keepalive > rules.keepalive)
        return packets.table(5, told)

    def _takes(self, message):
        rules, times, now = self._rules, self._published_at, time.monotonic()
        _require(not rules.is_full, "is_full")
        self._check_text(message.topic)
        _require(message.qos <= rules.qos, "qos")
        _require(rules.has_retain or not message.retain, "has_retain")
        is_reserved = message.topic.startswith(b"$")
        _require(rules.retains_reserved or not (is_reserved and message.retain), "retains_reserved")
        while times and times[0] < now - 1:
            times.popleft()
        if len(times) >= rules.publishes_a_second:
            _require(rules.beyond_rate != "hang up", "publishes_a_second")
            self._stand_in.breaches["publishes_a_second"] += 1
            if rules.beyond_rate == "refuse" and message.qos:
                _require(self._version == 5, "publishes_a_second")
                refusal = packets.acknowledge(PUBACK, message.packet_id, _QUOTA_EXCEEDED)
                self._to_client.write(refusal)
            return False
        # After a stall here, messages that were sent at a fair pace are all read at once.
        times.append(self._stand_in.beats[0])
        if message.qos and self._version == 5:
            self._unanswered.add(message.packet_id)
            _require(len(self._unanswered) <= rules.in_flight, "in_flight")
        return True

    def _checked_subscribe(self, body):
        rules, held = self._rules, self._stand_in.filters
        properties, at = self._properties(PacketTypes.SUBSCRIBE, body, 2)
        has_id = hasattr(properties, "SubscriptionIdentifier")
        _require(rules.has_subscription_ids or not has_id, "has_subscription_ids")
        wanted = dict(_filters(body[at:], 1))
        _require(len(wanted) <= rules.filters_in_packet, "filters_in_packet")
        for text in wanted:
            self._check_text(text)
        if len(held | set(wanted)) > rules.subscriptions:
            _require(rules.refuses_subscriptions, "subscriptions")
            self._stand_in.breaches["subscriptions"] += 1
            reasons = (_QUOTA_EXCEEDED if self._version == 5 else b"\x80") * len(wanted)
            answer = body[:2] + packets.table(self._version, b"") + reasons
            return self._to_client.write(packets.frame(SUBACK << 4, answer))
        held.update(wanted)
        self._asked_for.update(wanted)
        mask = 0xFF if rules.heeds_options else 3
        entries = [packets.text(text) + bytes([wanted[text][0] & mask]) for text in wanted]
        return body[:at] + b"".join(entries)

    def _check_text(self, text):
        _require(len(text) <= self._rules.topic_bytes, "topic_bytes")
        _require(text.count(b"/") < self._rules.levels, "levels")
        _require(not text.startswith(self._rules.forbidden), "forbidden")

    def _properties(self, packet_type, body, at):
        """Return the properties that start there, and where they end."""
        properties = Properties(packet_type)
        return properties, at + (properties.unpack(body[at:])[1] if self._version == 5 else 0)


def _filters(data, option_bytes):
    while data:
        end = 2 + unpack_from(">H", data)[0]
        yield data[2:end], data[end : end + option_bytes]
        data = data[end + option_bytes :]


def _require(is_kept, rule):
    if not is_kept:
        raise Breach(rule)
