"""One MQTT 5 connection for a command. Each call waits for its answer, or raises CommandError.

It has no thread, so a command that falls behind slows the node down rather than filling memory.
"""

import os
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import cbor2
from paho.mqtt.client import Client, MQTTMessage, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from midge_host.common.errors import CommandError, Exit

_FIRST_FAILURE = 0x80
_WRONG_LOGIN = 0x86
_NOT_AUTHORIZED = 0x87
_QUOTA_EXCEEDED = 0x97
_INVALID_NAMES = (0x8F, 0x90)  # These refuse a filter and a topic.
_OUR_FAULTS = (0x90, 0x95)  # The topic is invalid, or the packet is too large.
# Not `midge status`, which would be refused in the same way.
_KEPT_ROOM = (
    "; a full node keeps room for one administrator, so use the serial cable or an admin's --user,"
    " and end any other midge command"
)
_SKIPPED = "; subscribers with room may have it, and `midge status` shows what is full"
_EXITS = {_WRONG_LOGIN: Exit.DENIED, _NOT_AUTHORIZED: Exit.DENIED, _QUOTA_EXCEEDED: Exit.FULL}


class _OnSocket(Client):
    """paho on a socket that is open already, since it may lead to a serial port or a tunnel."""

    opened: socket.socket

    def _create_socket_connection(self) -> socket.socket:
        return self.opened


class Connection:
    def __init__(self, name: str, timeout: float, client_id: str, manual_ack: bool) -> None:
        self.name = name  # Error messages call the far end this.
        self.timeout = timeout
        self.cause = ""  # A tunnel says here why it has ended.
        self.client_id = client_id or "midge-cli-" + os.urandom(4).hex()
        self.mqtt = mqtt = _OnSocket(
            CallbackAPIVersion.VERSION2, self.client_id, protocol=MQTTv5, manual_ack=manual_ack
        )
        self.replies: deque[MQTTMessage] = deque()  # These come from $admin.
        self._messages: deque[MQTTMessage] = deque()
        self._answers: dict[int, list[ReasonCode]] = {}  # The keys are packet ids; CONNACK has 0.
        self._goodbye: ReasonCode | None = None
        self._was_open = False
        answers = self._answers
        mqtt.on_connect = lambda _, __, ___, reason, ____: answers.update({0: [reason]})
        mqtt.on_publish = lambda _, __, mid, reason, ___: answers.update({mid: [reason]})
        mqtt.on_subscribe = lambda _, __, mid, reasons, ___: answers.update({mid: reasons})
        mqtt.on_disconnect = lambda _, __, ___, reason, ____: setattr(self, "_goodbye", reason)
        mqtt.on_message = lambda _, __, message: self._messages.append(message)
        mqtt.message_callback_add("$admin/#", lambda _, __, reply: self.replies.append(reply))

    def open(self, opened: socket.socket, host: str = "localhost", window: int = 0xFFFF) -> None:
        """Log in over a socket. With TLS, the certificate must be for host.

        The node sends at most `window` Guaranteed messages beyond those acknowledged.
        """
        wishes = Properties(PacketTypes.CONNECT)
        wishes.ReceiveMaximum = window
        self.mqtt.opened = opened
        self.mqtt.connect(host, properties=wishes)
        self._answer(0, "the login", "; give --user, and set MIDGE_PASSWORD")
        self._was_open = True

    def close(self) -> None:
        self.mqtt.disconnect()
        self.mqtt.loop(0)

    def publish(
        self, topic: str, payload: bytes, qos: int = 1, retain: bool = False, **properties: Any
    ) -> int:
        """Return the reason code. Properties have paho's names, such as ResponseTopic."""
        packed = Properties(PacketTypes.PUBLISH)
        for name, value in properties.items():
            setattr(packed, name, value)
        try:
            sent = self.mqtt.publish(topic, payload, qos, retain, packed)
        except ValueError:
            raise CommandError(f"{topic!r} is no topic to publish to", Exit.USAGE) from None
        is_admin = topic.startswith("$admin/")
        remedy = "; administration needs the serial cable or an admin user" * is_admin
        return int(self._answer(sent.mid, f"the message for {topic}", remedy, _SKIPPED).value)

    def subscribe(self, *filters: str, qos: int = 1, **options: Any) -> None:
        """Options are those of paho's SubscribeOptions, such as retainHandling."""
        wishes = SubscribeOptions(qos, **options)
        mid = self.mqtt.subscribe([(text, wishes) for text in filters])[1]
        self._answer(mid or 0, f"the subscription to {' '.join(filters)}")

    def receive(self, seconds: float | None) -> MQTTMessage | None:
        """Return the next message, or None once the time is up."""
        return self._messages.popleft() if self.wait(lambda: self._messages, seconds) else None

    def admin(self, command: str, /, **arguments: object) -> Any:
        """Return the result of an $admin request."""
        self.publish(f"$admin/{command}", cbor2.dumps(arguments))
        if not self.wait(lambda: self.replies, self.timeout):
            raise CommandError(f"{self.name} does not answer $admin; is it Midge?", Exit.NOTHING)
        reply = cbor2.loads(self.replies.popleft().payload)
        if "error" in reply:
            raise CommandError(reply["error"])
        return reply["result"]

    def wait(self, condition: Callable[[], object], seconds: float | None) -> bool:
        """Serve the connection until the condition holds. Return False if the time ran out."""
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        while not condition():
            left = deadline - time.monotonic()
            failed = self.mqtt.loop(max(0, min(left, 1)))
            if failed and not condition():
                why = self._goodbye if self._goodbye and self._goodbye > _FIRST_FAILURE else None
                text = f"{self.name} closed the connection" + (f": {why}".lower() if why else "")
                if self.cause and not (why or self._was_open):
                    text = f"cannot reach {self.name}: {self.cause}"
                is_our_fault = why and why.value in _OUR_FAULTS
                raise CommandError(text, Exit.FAILED if is_our_fault else Exit.UNREACHABLE)
            if left <= 0:
                return bool(condition())
        return True

    def _answer(
        self, mid: int, request: str, if_denied: str = "", if_full: str = _KEPT_ROOM
    ) -> ReasonCode:
        if not self.wait(lambda: mid in self._answers, self.timeout):
            text = f"{self.name} did not answer {request} within {self.timeout:g} s"
            raise CommandError(text, Exit.NOTHING if mid else Exit.UNREACHABLE)
        reason = max(self._answers.pop(mid))
        if reason.is_failure:
            code = _EXITS.get(reason.value, Exit.FAILED)
            remedy = {Exit.DENIED: if_denied, Exit.FULL: if_full}
            text = f"{self.name} refused {request}: {str(reason).lower()}{remedy.get(code, '')}"
            if reason.value in _INVALID_NAMES and " $queue/" in request:
                text += "; is there such a queue? See `midge queue list`"
            raise CommandError(text, code)
        return reason
