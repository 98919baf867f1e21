"""What only a bridge does to messages on their way: CBOR as JSON."""

import hashlib
from collections.abc import Callable

from midge.message import Message
from midge.mqtt.wire import Reader
from midge.upstream.translation import Translator
from midge_host.upstream.payloads import cbor_to_json, json_to_cbor

_ABOUT_PAYLOAD = b"\x01\x03"  # the properties that state its format and its type


class BridgeTranslator(Translator):
    is_cbor: Callable[[bytes], bool]

    def digest(self, message: Message) -> bytes:
        """Brokers hold retained values with these digests, so the method has to stay."""
        digest = hashlib.blake2s(b"%d\0%s\0" % (self.identity, message.topic), digest_size=8)
        digest.update(self.node.store.payload(message) if message.first_chunk >= 0 else b"")
        return digest.hexdigest().encode()

    def upward(self, message: Message, is_state: bool) -> Message:
        sent = super().upward(message, is_state)
        return self._convert(sent, cbor_to_json) if self.is_cbor(message.topic) else sent

    def downward(self, message: Message) -> Message:
        is_cbor = message.first_chunk >= 0 and self.is_cbor(message.topic)
        return self._convert(message, json_to_cbor) if is_cbor else message

    def _convert(self, message: Message, convert: Callable[[bytes], bytes | None]) -> Message:
        message = self.whole(message)
        if payload := convert(bytes(message.payload)):
            message.payload, message.size = payload, len(payload)
            reader = Reader(memoryview(message.properties))
            reader.end, message.properties = len(message.properties), b""
            while (start := reader.at) < reader.end:
                key = reader.byte()
                reader.value(key)
                message.properties += (
                    reader.buffer[start : reader.at] if key not in _ABOUT_PAYLOAD else b""
                )
        return message
