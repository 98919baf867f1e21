"""Publishing from an interrupt handler, which may neither allocate nor enter the broker."""

from array import array

from midge.compat import TYPE_CHECKING, const
from midge.errors import StoreError

if TYPE_CHECKING:
    from collections.abc import Callable

    from midge.board import HasNode

_POLL_MS = const(20)


class InterruptPublisher:
    """A ring of integers that one handler fills and the loop publishes, in order.

    The handler alone moves the head and the loop alone the tail, so there is no lock.
    A value is safe from a power cut only once the loop has published it.
    """

    def __init__(
        self,
        broker: "HasNode",
        topic: str,
        capacity: int = 32,
        encode: "Callable[[int], object]" = str,
        qos: int = 1,
        retain: bool = False,
    ) -> None:
        self._node = broker.node
        self._topic, self._encode, self._qos, self._retain = topic, encode, qos, retain
        self._ring = array("i", [0] * (capacity + 1))
        self._head = self._tail = 0
        self._lost = self._counted = 0
        broker.node.hooks.services.append(self)

    def put(self, value: int) -> bool:
        """Safe in a hard interrupt. Return False, and count the loss, if the ring is full."""
        following = (self._head + 1) % len(self._ring)
        if following == self._tail:
            self._lost += 1
            return False
        self._ring[self._head] = value
        self._head = following
        return True

    def tick(self, now: int) -> int:
        lost = self._lost
        if lost != self._counted:
            self._node.monitor.count("dropped/interrupt", lost - self._counted)
            self._counted = lost
        if self._tail != self._head:
            # As a callback's publications do, these share one commit.
            self._node.agenda.later(self._node.application.call, self._drain, None)
        return _POLL_MS

    def _drain(self, _: object) -> None:
        application = self._node.application
        head = self._head  # A handler that never pauses must not keep the loop here.
        while self._tail != head:
            value = self._ring[self._tail]
            self._tail = (self._tail + 1) % len(self._ring)
            try:
                payload = self._encode(value)
                application.route(
                    application.compose(self._topic, payload, self._qos, self._retain)
                )
            except StoreError:
                self._node.monitor.count("dropped/interrupt")
