"""What `midge flash` can say of a store that has had no traffic yet."""

from midge.core.wear import SECONDS_AN_ERASE
from midge.features.health.forecast import RATED_ERASES
from midge.store.repeats import REPEAT_BYTES
from midge.store.room import readings_that_fit
from midge_host.health import words

_BLOCK_BYTES = 4096
_SMALL_BYTES, _LARGE_BYTES = 5, 100
_STORED_BYTES = 150  # A large reading takes these, with its acknowledgement and compaction.


def describe_store(size: int, erases: int | None, quota: int | None = None) -> list[str]:
    """Return sentences on outage and life. A store on a disk has no erases."""
    small, large = (_readings(size, quota, each) for each in (_SMALL_BYTES, _LARGE_BYTES))
    lines = [
        f"Its store of {size >> 10} KiB holds about {small:,} readings of {_SMALL_BYTES} bytes, or "
        f"{large:,} of {_LARGE_BYTES}. At one a minute, it rides out an outage of "
        f"{words.duration(60 * small)}, or {words.duration(60 * large)}."
    ]
    if erases is not None:
        left = max(0, RATED_ERASES - erases)
        lines.append(
            f"The flash has {words.duration(left * SECONDS_AN_ERASE)} left under any QoS 0 "
            f"traffic, or {words.duration(left * size / _STORED_BYTES)} if it stores one "
            f"{_LARGE_BYTES}-byte QoS 1 message every second."
        )
    return lines


def _readings(size: int, quota: int | None, payload_bytes: int) -> int:
    fitting = readings_that_fit(size // _BLOCK_BYTES, payload_bytes)
    # The first reading of a topic in each segment takes more, which adds about a twentieth.
    return min(fitting, (quota or size) * 19 // 20 // (REPEAT_BYTES + payload_bytes))
