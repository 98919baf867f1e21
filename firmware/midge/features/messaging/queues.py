"""The queues of a node: declaring them, binding consumers to them, and deleting them."""

from midge import cbor
from midge.compat import Any, Callable, Sequence, const
from midge.core.destination import Destination
from midge.core.kinds import QUEUE
from midge.core.node import Node
from midge.errors import LimitError, MidgeError, StoreError
from midge.features.messaging.consumer import Consumer, address_of
from midge.features.messaging.queue import Queue
from midge.topics.filters import EITHER, compile_filter, is_exception
from midge.topics.vpn import inward

_LINGER_SECONDS = const(60)  # A temporary queue outlives its last consumer by this long.


def compile_filters(texts: str | Sequence[str]) -> list[bytes]:
    texts = [texts] if isinstance(texts, str) else texts
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("filters must be text")
    return [compile_filter(text.encode(), EITHER) for text in texts]


def _check_options(options: dict[str, Any]) -> None:
    for key, value in options.items():
        if key in ("exclusive", "last_value", "temporary"):
            is_valid = type(value) is bool
        elif key in ("window", "ttl", "quota"):
            is_valid = type(value) is int and value > 0
        elif key == "max_redeliveries":
            is_valid = type(value) is int and 0 <= value <= 250
        elif key == "dead":
            is_valid = type(value) is str and bool(not value or address_of(value.encode()))
        else:
            is_valid = key == "when_full" and value in ("skip", "refuse", "drop_oldest")
        if not is_valid:
            raise ValueError("a queue cannot have %s = %r" % (key, value))


def set_filters(destination: Destination, filters: Sequence[bytes], options: int) -> None:
    """Give a destination exactly these filters. If they pass the limit, nothing changes."""
    router = destination.router
    old = [entry[0] for entry in router.trie.filters(destination.id)]
    needed = router.trie.count - len(old) + len(set(filters))
    if needed > max(router.trie.count, router.limits.subscriptions):
        router.monitor.count("refused/subscriptions")
        raise LimitError("that makes %d subscriptions; raise limits.subscriptions" % needed)
    # In this order, a power cut never leaves a filter without its exceptions.
    for compiled in sorted(old, key=is_exception):
        if compiled not in filters:
            destination.unsubscribe(compiled)
    for compiled in sorted(filters, key=is_exception, reverse=True):
        destination.subscribe(compiled, options)


class Queues:
    def __init__(self, node: Node, vpns: Sequence[str]) -> None:
        self.router, self._vpns = node.router, vpns
        self.by_address: dict[bytes, Queue] = {}
        # This is told an address and whether its queue exists. Raising prevents a new queue.
        self.on_change: Callable[[bytes, bool], object] = lambda *_: None
        for backlog in node.backlogs(QUEUE):
            queue = self.by_address[backlog.name] = Queue(self.router, backlog)
            queue.configure(cbor.loads(backlog.settings))
            self.router.trie.add(backlog.name, queue.id, 1)  # A power cut may have lost this.
        node.hooks.chores.append(self._tick)
        node.hooks.queue_makers.append(self._find_or_declare)

    def find(self, address: bytes) -> Queue:
        if address not in self.by_address:
            raise MidgeError("there is no queue at %r" % address.decode())
        return self.by_address[address]

    def may_exist(self, address: bytes, origin: object) -> bool:
        """Tell whether a queue is here, or may be beyond a link. Other subscribers do not count."""
        if address in self.by_address:
            return True
        router = self.router
        count, links = router.match(address, origin), router.neighbours
        for hit in router.trie.hits[: max(count, 0)]:
            taker = router.destinations.get(hit >> 8)
            if taker is not origin and (taker in links or origin in links):
                return True
        return count < 0  # A forbidden publisher must not learn whether the queue exists.

    def declare_named(
        self, name: str, filters: str | Sequence[str], vpn: str, options: dict[str, Any]
    ) -> None:
        """Check what a user has asked for, and declare that queue. Raises ValueError."""
        if vpn and vpn not in self._vpns:
            raise ValueError("there is no VPN called %r" % vpn)
        _check_options(options)
        compiled = [inward(vpn, each) for each in compile_filters(filters)]
        self._declare(inward(vpn, address_of(name.encode())), compiled, options)

    def _declare(self, address: bytes, filters: Sequence[bytes], options: dict[str, Any]) -> Queue:
        """Create a queue, or replace its filters and options. It keeps its messages."""
        router, old = self.router, self.by_address.get(address)
        # The limit allows one more queue for dead letters.
        if not old and len(self.by_address) >= router.limits.queues + ("for_dead" in options):
            router.monitor.count("refused/queues")
            raise LimitError("there are %d queues; raise limits.queues" % len(self.by_address))
        queue = old or self._create(address, options)
        try:
            set_filters(queue, [address] + list(filters), 1)
            self.on_change(address, True)
            if old and options != old.options:
                router.store.define(queue.backlog, QUEUE, address, cbor.dumps(options))
        except MidgeError:
            if not old:
                queue.remove()
                del self.by_address[address]
            raise
        queue.configure(options)
        return queue

    def _create(self, address: bytes, options: dict[str, Any]) -> Queue:
        number = self.router.next_id()
        try:
            queue = self.by_address[address] = Queue(self.router)
            queue.configure(options)
            self.router.store.define(queue.backlog, QUEUE, address, cbor.dumps(options))
        except Exception:
            self.by_address.pop(address, None)
            self.router.abandon(number)
            raise
        return queue

    def delete(self, queue: Queue) -> None:
        address = queue.backlog.name
        if queue.consumers:
            raise MidgeError("%r has consumers; stop them first" % address.decode())
        queue.remove()
        del self.by_address[address]
        self.on_change(address, False)

    def bind(self, consumer: Consumer, name: bytes) -> bool:
        """Have a consumer take from a queue. Return False if this node has none of that name."""
        address = consumer.address(name)
        queue = self.by_address.get(address)
        # A lack of heap may have left a temporary queue without its filter.
        if name.startswith(b"~") and not (queue and self.router.trie.count_of(queue.id)):
            queue = self._declare(address, (), {"temporary": True, "owner": consumer.owner})
        if not queue:
            return False
        if queue.options.get("owner", consumer.owner) != consumer.owner:
            raise MidgeError("%r belongs to another client" % name.decode())
        queue.attach(consumer)
        return True

    def bind_endpoint(self, consumer: Consumer, text: bytes) -> None:
        """Bind NAME/FILTER. As in JMS, a different filter empties the endpoint."""
        name, _, wanted = text.partition(b"/")
        address, compiled = consumer.address(name), consumer.compile(wanted)
        queue = self.by_address.get(address)
        is_changing = queue and queue.options.get("endpoint") != compiled
        if queue and is_changing and (queue.consumers or "endpoint" not in queue.options):
            raise MidgeError("%r is in use with other filters" % name.decode())
        queue = self._declare(address, (compiled,), {"endpoint": compiled, "dead": ""})
        if is_changing:
            queue.backlog.clear()
        queue.attach(consumer)

    def _find_or_declare(self, address: bytes, options: dict[str, Any]) -> Queue:
        return self.by_address.get(address) or self._declare(address, (), options)

    def _tick(self) -> None:
        for queue in list(self.by_address.values()):
            idle = self.router.clock.uptime - queue.idle_since
            if queue.options.get("temporary") and not queue.consumers and idle > _LINGER_SECONDS:
                try:
                    self.router.monitor.count("dropped/temporary_queue", queue.backlog.count)
                    self.delete(queue)
                except StoreError:
                    pass  # The store has reported the fault, and the next tick tries again.
            else:
                queue.tick()
