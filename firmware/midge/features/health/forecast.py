"""How long the store would last through an outage, and how long the flash will last."""

from midge.compat import TYPE_CHECKING, const
from midge.core.node import Node
from midge.core.wear import SECONDS_AN_ERASE
from midge.forward.traffic import TOPIC_BITS, Traffic
from midge.store.room import readings_that_fit

if TYPE_CHECKING:
    from midge.forward.forwarder import Forwarder

RATED_ERASES = const(100_000)  # NOR flash is usually rated for so many.
YEARS_MAX = const(100)
_BLOCK_BYTES = const(4096)
_RATE_SECONDS = const(10)  # An average over a shorter time means nothing.
_GROWTH_BYTES = const(1024)  # Neither does less growth than this.


def outage_hours(node: Node, spools: "list[Forwarder]") -> float | None:
    """Return the time until the first spool, or the store that they share, is full."""
    store, hours, total = node.store, [], 0.0
    for spool in spools:
        if rate := _growth(node, spool) or _offered(node, spool.traffic):
            total += rate
            hours.append((spool.backlog.quota - spool.backlog.size) / rate / 3600)
    if not total:
        return None
    room = store.backlog_bytes_max() - (store.size - store.usable_bytes()) - store.used_bytes()
    return 0.0 if store.is_short else max(0.0, min(hours + [room / total / 3600]))


def _growth(node: Node, spool: "Forwarder") -> float:
    """Return the bytes a second by which a spool has lately grown in an outage, or 0."""
    uptime, size = node.clock.uptime, spool.backlog.size
    older, newer = spool.traffic.older, spool.traffic.newer
    if spool.online or size - older[1] < _GROWTH_BYTES:
        return 0
    # Once the present span has outlasted the last, the traffic has slowed, and it alone counts.
    has_slowed = size > newer[1] and uptime - newer[0] > max(_RATE_SECONDS, newer[0] - older[0])
    since, size_then = newer if has_slowed else older
    return (size - size_then) / max(1, uptime - since)


def _offered(node: Node, traffic: Traffic) -> float:
    """Return the bytes a second that the traffic since the start would have taken, or 0."""
    count, store = traffic.count, node.store
    if node.clock.uptime < _RATE_SECONDS or not count:
        return 0
    bits = bin(traffic.topics).count("1")
    topics = bits * TOPIC_BITS // (TOPIC_BITS + 1 - bits)  # More topics share more bits.
    sizes = traffic.payload_bytes // count, traffic.topic_bytes // count
    fitting = readings_that_fit(store.size // _BLOCK_BYTES, sizes[0], sizes[1], max(1, topics))
    return store.spool_bytes() / max(1, fitting) * count / node.clock.uptime


def flash_years(node: Node) -> float | None:
    """Assume the rate of erases since the start, except that Direct messages keep to the budget."""
    store, wear, seconds = node.store, node.router.wear, node.clock.uptime
    mean, blocks = store.mean_erases(), store.size // _BLOCK_BYTES
    if mean is None or seconds < _RATE_SECONDS:
        return None
    erases = max(0, store.erases() - wear.erases_at_start - 1)  # Any write may cause the first.
    direct = min(erases, wear.direct_erases)
    per_block = (erases - direct) / blocks + min(direct / blocks, seconds / SECONDS_AN_ERASE)
    left = max(0, RATED_ERASES - mean) * (seconds / (365 * 86400))
    return left / per_block if left < YEARS_MAX * per_block else float(YEARS_MAX * (left > 0))
