"""The fast path's kernels, under the same rules as those in kernels.py."""

# ruff: noqa: RUF046 (in viper, int() is the cast from a Python value to a machine word)

from midge.compat import TYPE_CHECKING, const, micropython, ptr8, ptr32
from midge.kernels import check_text, gather, walk

if TYPE_CHECKING:
    # Viper's only annotation for a Python value is `object`.
    from typing import Any as object

# A plain PUBLISH's shape is the bytes between its topic and its payload.
PROPERTIES = const(1)  # This is MQTT 5's empty list of properties.
NUMBERED = const(2)  # A packet id takes two bytes, and 2 is also the flag for QoS 1.
RUN_MAX = const(32)  # A run has at most so many packets.
MATCHED_MAX = const(15)  # Its packets match at most so many filters.
GROWTH_BYTES = const(8 * RUN_MAX + 32)  # Stamps make a run at most this much longer.
_PUBLISH = const(0x30)
_DOLLAR = const(0x24)


@micropython.viper
def extend_run(run: object, most: int) -> int:
    """Add the plain PUBLISH packets from run.stop on to a run, until it has `most` or is too long.

    Plain means whole, valid, without properties, and not on a $ topic. The first packet's
    subscribers are left in the trie; the others must match exactly the same filters.
    Notes each one's PUBACK in run.acknowledgements, and returns how many the run then has.
    """
    inbox = run.inbox
    tree = run.trie.tree
    at = int(run.stop)
    end = int(run.end)
    if at < 0 or end > int(len(inbox)) or most > RUN_MAX:
        raise IndexError
    staged_to = int(run.start) + int(len(run.stage)) - GROWTH_BYTES
    if end > staged_to:
        end = staged_to
    data = ptr8(inbox)
    trail = ptr32(tree.trail)
    matched = ptr32(run.matched)
    acknowledgements = ptr8(run.acknowledgements)
    shape = int(run.shape)
    size_max = int(run.size_max)
    topic_max = int(run.topic_max)
    slashes_max = int(run.levels_max) - 1
    count = int(run.count)
    content = int(run.content_bytes)
    while count < most and at + 5 <= end and data[at] == _PUBLISH | shape & NUMBERED:
        size = data[at + 1]
        topic = at + 4
        if size >= 0x80:
            size += (data[at + 2] - 1) << 7
            topic += 1
            if data[at + 2] >= 0x80 or size < 0x80:
                break
        stop = topic - 2 + size
        if stop > end or size > size_max:
            break
        topic_end = topic + (data[topic - 2] << 8 | data[topic - 1])
        if topic_end + shape > stop or topic_end == topic or topic_end - topic > topic_max:
            break
        if data[topic] == _DOLLAR or (shape & PROPERTIES and data[topic_end + shape - 1]):
            break
        if shape & NUMBERED:
            if data[topic_end] | data[topic_end + 1] == 0:
                break
            acknowledgements[4 * count + 2] = data[topic_end]
            acknowledgements[4 * count + 3] = data[topic_end + 1]
        found = int(check_text(inbox, topic, topic_end))
        used = int(walk(tree, inbox, topic, topic_end))
        if (found | used) < 0 or found & 1 or found >> 1 > slashes_max:
            break
        # matched lists the first packet's matching nodes, and ends with 0.
        found = 0
        step = 0
        while step < used and found < MATCHED_MAX:
            if trail[step + 1] == 0:
                if count == 0:
                    matched[found] = trail[step]
                elif matched[found] != trail[step]:
                    break
                found += 1
            step += 2
        if step < used or (count and matched[found]):
            break
        if count == 0:
            matched[found] = 0
            run.hit_count = gather(run.trie, tree.trail, used)
        count += 1
        content += size - 2 - shape
        at = stop
    run.count = count
    run.content_bytes = content
    run.stop = at
    return count


@micropython.viper
def reshape(run: object, shape: int, packet_id: int, lists: object) -> int:
    """Write a run's packets to run.stage in another shape, and return their length.

    Their ids count up from packet_id in the upper half of the range. With PROPERTIES, each gets the
    next of some short lists of properties, and the last list serves all that are left.
    Trusts extend_run's work, and that the stage has room for GROWTH_BYTES more.
    """
    data = ptr8(run.inbox)
    stage = ptr8(run.stage)
    old_shape = int(run.shape)
    at = int(run.start)
    end = int(run.stop)
    properties = ptr8(lists)
    lists_end = int(len(lists))
    to = listed = 0
    while at < end:
        size = data[at + 1]
        at += 2
        if size >= 0x80:
            size += (data[at] - 1) << 7
            at += 1
        stop = at + size
        list_end = listed + (shape & PROPERTIES) + properties[listed]
        size += (shape & NUMBERED) + list_end - listed - old_shape
        stage[to] = _PUBLISH | shape & NUMBERED
        to += 1
        if size >= 0x80:
            stage[to] = size & 0x7F | 0x80
            size >>= 7
            to += 1
        stage[to] = size
        to += 1
        topic_end = at + 2 + (data[at] << 8 | data[at + 1])
        while at < topic_end:
            stage[to] = data[at]
            to += 1
            at += 1
        if shape & NUMBERED:
            packet_id += 1
            stage[to] = packet_id >> 8 & 0xFF | 0x80
            stage[to + 1] = packet_id & 0xFF
            to += 2
        for place in range(listed, list_end):
            stage[to] = properties[place]
            to += 1
        if list_end < lists_end:
            listed = list_end
        at += old_shape
        while at < stop:
            stage[to] = data[at]
            to += 1
            at += 1
    return to
