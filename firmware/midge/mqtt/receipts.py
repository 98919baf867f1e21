"""The ids of the QoS 2 messages that a client has sent and not yet released.

They are marks of its session's backlog, which have to fit in one record. Some clients send
hundreds at once, whatever Receive Maximum says, but they number them in order. So beyond the
window a mark stands for a run: its first id, and how many follow.
"""

from midge.compat import Sequence, const

RELEASING = const(0x10000)  # A mark with this bit is the id of a QoS 2 message that was sent.
_RUN_SHIFT = const(17)
_RUN_MAX = const(0x1FFF)  # A mark then needs no heap on a board.
_GAP_MAX = const(256)  # A run may span so many ids that went to other packets.
_USUAL_IN_FLIGHT = const(20)  # This is the default of the Paho and Mosquitto clients.


def find_mark(marks: Sequence[int], packet_id: int) -> int:
    """Return the mark that covers an id, or 0."""
    for mark in marks:
        if not mark & RELEASING and packet_id - mark & 0xFFFF <= mark >> _RUN_SHIFT:
            return mark
    return 0


def with_id(marks: Sequence[int], packet_id: int, window: int) -> list[int] | None:
    """Return the marks with one more id, or None if it fits nowhere."""
    received = [mark for mark in marks if not mark & RELEASING]
    is_full = len(received) >= max(_USUAL_IN_FLIGHT, 2 * window)
    if len(received) >= window:
        last = received[-1]
        length = packet_id - last & 0xFFFF
        if length <= min(_RUN_MAX, (last >> _RUN_SHIFT) + (_GAP_MAX if is_full else 1)):
            run = length << _RUN_SHIFT | last & 0xFFFF
            return [run if mark == last else mark for mark in marks]
    return None if is_full else list(marks) + [packet_id]


def without_id(marks: Sequence[int], mark: int, packet_id: int) -> list[int]:
    """Return the marks less an id, and less those before it in its run.

    PUBRECs arrive in order, so a client that releases one id will not resend an earlier one.
    """
    length = (mark >> _RUN_SHIFT) - (packet_id - mark & 0xFFFF) - 1
    if length < 0:
        return [other for other in marks if other != mark]
    rest = length << _RUN_SHIFT | packet_id % 0xFFFF + 1
    rest -= (packet_id == 0xFFFF) << _RUN_SHIFT  # There is no id 0.
    return [rest if other == mark else other for other in marks]
