"""Offers a node's queues to consumers on other nodes, who borrow in ordinary messages.

    $lend/from/NAME   to the queue's node: a consumer's token, a verb and message numbers
    $lend/to/TOKEN    to the consumer's node: a message, with its number and topic in front

Nothing here is durable, and any of it may be lost. So the borrower keeps saying what it
holds. If it falls silent about a message, the queue takes back all that it lent.
"""

from midge.compat import TYPE_CHECKING, const
from midge.core.destination import NOW, Destination
from midge.errors import MidgeError
from midge.features.messaging.consumer import PREFIX

if TYPE_CHECKING:
    from midge.core.node import Node
    from midge.features.messaging.loans import Loans
    from midge.features.messaging.messaging import Messaging
    from midge.message import Message

# Verbs, beside the verdicts.
HOLDING = const(4)
LEAVING = const(5)

LOAN = b"midge-loan"


def lending_topic(address: bytes, tail: bytes = b"") -> bytes:
    """Return the topic of a queue's lender, or with a token, of a borrower; in the same VPN."""
    root, _, name = address.partition(PREFIX)
    return root + (b"$lend/to/" + tail if tail else b"$lend/from/" + name)


class Lender(Destination):
    _loans: "Loans | None" = None  # until somebody borrows

    def __init__(self, messaging: "Messaging", node: "Node") -> None:
        super().__init__(node.router)
        self._messaging, self._node = messaging, node
        messaging.queues.on_change = self._offer
        for address in messaging.queues.by_address:
            self._offer(address, True)

    def plan(self, message: "Message", qos: int) -> int:
        return NOW

    def deliver(self, message: "Message", options: int) -> None:
        self.router.agenda.later(self._hear, message.topic, bytes(message.payload))

    def starve(self) -> bool:
        return True  # Any word may be lost, so its link need not send it again.

    def _offer(self, address: bytes, exists: bool) -> None:
        if exists and PREFIX + b"~" not in address:
            self.subscribe(lending_topic(address), 1)
        else:
            self.unsubscribe(lending_topic(address))

    def _hear(self, topic: bytes, payload: bytes) -> None:
        try:
            from midge.features.messaging.loans import Loans

            self._loans = self._loans or Loans(self._messaging, self._node)
            self._loans.hear(topic, payload)
        except (MidgeError, MemoryError, TypeError, ValueError):
            self.router.monitor.count("refused/loan")
