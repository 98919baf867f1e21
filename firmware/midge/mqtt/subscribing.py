"""SUBSCRIBE and UNSUBSCRIBE, a filter at a time, so that the packet need not fit in RAM."""

from struct import pack

from midge.compat import const
from midge.core.destination import AS_PUBLISHED, ECHO, TAGGED
from midge.core.router import FORBIDDEN, FULL
from midge.errors import MidgeError
from midge.mqtt.connection import Connection
from midge.mqtt.prefixes import ClientPrefix
from midge.mqtt.session import Session
from midge.mqtt.wire import (
    MALFORMED,
    PROTOCOL_ERROR,
    SUBSCRIPTION_ID,
    Forbidden,
    ProtocolError,
    Reader,
    packet,
)

_NO_LOCAL = const(0x04)
_NO_SUBSCRIPTION = const(0x11)
_FAILURE = const(0x80)
_FILTER_INVALID = const(0x8F)


class Subscribing:
    """Lives as long as one packet."""

    def __init__(
        self,
        connection: Connection,
        session: Session,
        adding: bool,
        is_bridge: bool,
        reader: Reader,
    ) -> None:
        self._connection, self._session = connection, session
        self._adding, self._is_bridge = adding, is_bridge
        self._packet_id = reader.packet_id()
        self._tag = 0
        if connection.version == 5:
            properties = reader.properties(b"\x0b\x26" if adding else b"\x26")
            self._tag = properties.get(SUBSCRIPTION_ID, 0)
            if SUBSCRIPTION_ID in properties and not self._tag:
                raise ProtocolError(PROTOCOL_ERROR)
        if reader.at == reader.end and not reader.more:  # 3.8.3: at least one filter
            raise ProtocolError(PROTOCOL_ERROR)
        self._reasons = bytearray()

    def read_filters(self, reader: Reader) -> None:
        connection, buffer = self._connection, reader.buffer
        while reader.at < reader.end or reader.more:
            at = reader.at
            size = buffer[at] << 8 | buffer[at + 1] if at + 2 <= reader.end else 0
            if reader.more and at and at + 2 + size + self._adding > reader.end:
                connection.resume = self.read_filters
                return
            if len(self._reasons) >= len(buffer):  # The answer has to fit in RAM.
                raise ProtocolError(FULL, "filters")
            reason = self._apply(reader.text(), reader.byte() if self._adding else 0)
            self._reasons.append(reason if connection.version == 5 else min(reason, _FAILURE))
        body = pack(">H", self._packet_id)
        if connection.version == 5:
            body += b"\0" + self._reasons
        elif self._adding:
            body += self._reasons
        connection.send(packet(0x90 if self._adding else 0xB0, body), True)

    def _apply(self, text: bytes, flags: int) -> int:
        """Act on one filter, and return its reason code."""
        session, limits = self._session, self._connection.node.limits
        if flags & (0xC0 if self._connection.version == 5 else 0xFC):  # 3.8.3.1
            raise ProtocolError(MALFORMED)
        qos, handling = flags & 3, flags >> 4
        if qos == 3 or handling == 3:
            raise ProtocolError(PROTOCOL_ERROR)
        if len(text) > limits.topic_bytes or text.count(b"/") >= limits.topic_levels:
            session.router.monitor.blame("refused/filter_size", session.client_id, text)
            return _FILTER_INVALID
        if self._is_bridge:
            flags |= _NO_LOCAL | AS_PUBLISHED
        options = (flags ^ _NO_LOCAL) & (3 | ECHO | AS_PUBLISHED) | TAGGED * (self._tag > 0)
        found = session.router.hooks.prefixes.of(text)
        prefix = found if isinstance(found, ClientPrefix) else None
        if found.needs and not prefix:
            return _FILTER_INVALID
        try:
            if not self._adding:
                if prefix:
                    return 0 if prefix.unsubscribe(session, text) else _NO_SUBSCRIPTION
                return 0 if session.unsubscribe(session.compile(text)) else _NO_SUBSCRIPTION
            if prefix:
                return prefix.subscribe(session, text, options, self._tag)
            compiled = session.grant(text)
            is_new = session.subscribe(compiled, options, self._tag)
        except ValueError:
            if prefix or text.startswith(b"$smf/"):  # To MQTT, the filter is well-formed.
                return _FILTER_INVALID
            raise ProtocolError(MALFORMED) from None
        except Forbidden:
            session.router.monitor.blame("refused/forbidden", session.client_id, text)
            return FORBIDDEN
        except MidgeError:
            return FULL
        if handling == 0 or (handling == 1 and is_new):
            session.want_retained(compiled, options)
            if session.scans and session.scans[-1].size() > 2 * limits.subscriptions:
                raise ProtocolError(FULL, "not_reading")
        return qos
