"""A $ prefix that has more to say to MQTT clients than yes or no."""

from midge.core.prefixes import Prefix
from midge.message import Message
from midge.mqtt.session import Session
from midge.mqtt.wire import Forbidden


class ClientPrefix(Prefix):
    def subscribe(self, session: Session, text: bytes, options: int, tag: int) -> int:
        """Return the reason code for the SUBACK. Raise ValueError if the filter is invalid."""
        raise Forbidden

    def unsubscribe(self, session: Session, text: bytes) -> bool:
        """Return whether there was such a subscription."""
        return False

    def answer(self, session: Session, message: Message) -> bool:
        """Return True to accept a client's message, which is then neither counted nor routed."""
        return False
