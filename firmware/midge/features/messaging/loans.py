"""The queue's end of its loans to consumers on other nodes. lender.py has the protocol."""

from binascii import crc32

from midge import cbor
from midge.compat import TYPE_CHECKING, const
from midge.core.router import ACCEPTED
from midge.errors import StoreError
from midge.features.messaging.consumer import DONE, PREFIX, UNTRIED, Consumer
from midge.features.messaging.lender import HOLDING, LEAVING, LOAN, lending_topic
from midge.message import user_property
from midge.store.copying import with_own_chunks

if TYPE_CHECKING:
    from midge.core.node import Node
    from midge.features.messaging.messaging import Messaging
    from midge.message import Message

_LEASE_SECONDS = const(15)


class Loan(Consumer):
    """Stands in for a consumer on another node."""

    def __init__(self, loans: "Loans", address: bytes, topic: bytes) -> None:
        super().__init__()
        self._router, self._address, self._topic = loans.router, address, topic
        self._offset = loans.offset
        self.heard_at = {0: loans.router.clock.uptime}  # of the consumer, and of each message

    def address(self, name: bytes) -> bytes:
        return self._address  # its own node has checked its rights

    def send(self, message: "Message", number: int = 0, redeliveries: int = 0) -> None:
        router = self._router
        ticket = number + self._offset
        note = b"%d %d %s" % (ticket, redeliveries, message.topic)
        message.properties = user_property(LOAN, note) + message.properties
        message.topic, message.stamp, message.qos = self._topic, b"", 1
        if with_own_chunks(router.store, message, router.route) != ACCEPTED:
            raise StoreError("the link cannot take it")
        self.heard_at[ticket] = router.clock.uptime  # first, so that no loan is without a lease
        self.held.append((ticket, number))


class Loans:
    def __init__(self, messaging: "Messaging", node: "Node") -> None:
        self.router = node.router
        self._messaging = messaging
        # Added to message numbers, as queues of one name on two nodes may lend to one consumer.
        self.offset = crc32(node.name.encode()) >> 3
        self._loans: dict[bytes, Loan] = {}
        node.hooks.chores.append(self._tick)

    def hear(self, topic: bytes, payload: bytes) -> None:
        address = topic.replace(b"$lend/from/", PREFIX, 1)
        token, verb, numbers = cbor.loads(payload)
        reply_to = lending_topic(address, b"%x" % token)
        is_new = verb == HOLDING and reply_to not in self._loans
        if is_new and address in self._messaging.queues.by_address:
            loan = Loan(self, address, reply_to)
            self._loans[reply_to] = loan  # first, as it may need heap
            try:
                self._messaging.bind(loan, PREFIX + address.partition(PREFIX)[2])
            except Exception:
                del self._loans[reply_to]
                raise
        if reply_to in self._loans:
            self._act(reply_to, verb, numbers)

    def _act(self, key: bytes, verb: int, numbers: "list[int]") -> None:
        loan = self._loans[key]
        if verb == LEAVING:
            self._messaging.unbind(loan)
            del self._loans[key]
        elif verb == HOLDING:
            for number in [0] + numbers:
                if number in loan.heard_at:
                    loan.heard_at[number] = self.router.clock.uptime
        elif DONE <= verb <= UNTRIED and numbers and numbers[0]:
            loan.settle(numbers[0], verb)
            loan.heard_at.pop(numbers[0], 0)

    def _tick(self) -> None:
        uptime = self.router.clock.uptime
        for key, loan in list(self._loans.items()):
            if uptime - min(loan.heard_at.values()) > _LEASE_SECONDS:
                self.router.monitor.event("queue/consumer_lost", "no word from %r" % key)
                self._act(key, LEAVING, [])
