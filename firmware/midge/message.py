"""A publication on its way through the broker."""

from midge.compat import Any, Buffer


class Message:
    """The payload usually borrows a shared buffer: call own() to keep the message for later."""

    # Class defaults, so that a plain message pays for none of these.
    retain = False
    properties = b""  # MQTT 5 properties that pass through untouched, as on the wire
    expiry = -1  # seconds of life at publication; -1 for ever
    stamp = b""  # where it entered the mesh, if that was another node
    first_chunk = 0  # If not 0, the payload is in the store as chunks, from this number on.
    is_last_try = False  # Nobody would send it again if it were refused.
    # The connection that awaits a PUBACK with this id, if that may come in a later turn.
    asker: Any = None
    packet_id = 0

    # Of a neighbour's retained value:
    is_repair = False  # It was asked for, and is no new publication.
    is_passing = False  # It is delivered, but no copy is kept here.
    audience: list[int] | None = None  # It is only for these destinations.

    # Known once stored:
    seq = 0
    weight = 0  # the bytes of store that it takes, if it was added and not read back
    follows = 0  # It is not stored, and goes upstream after the spooled one with this number.
    sent_as = 0  # The neighbour may have got it under this number, or from another store.
    boot = 0
    uptime = 0
    date = 0
    age = 0  # seconds, at least

    def __init__(self, topic: bytes, payload: Buffer, qos: int = 0, retain: bool = False) -> None:
        self.topic = topic
        self.payload = payload
        self.size = len(payload)
        self.qos = qos
        if retain:
            self.retain = True

    def own(self) -> "Message":
        self.payload = bytes(self.payload)
        return self

    def expired(self) -> bool:
        return 0 <= self.expiry < self.age


def user_property(name: bytes, value: bytes) -> bytes:
    """Return an MQTT 5 user property, to append to a message's properties."""
    return b"\x26" + len(name).to_bytes(2, "big") + name + len(value).to_bytes(2, "big") + value
