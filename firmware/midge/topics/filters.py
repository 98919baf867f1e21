"""Topic filters: MQTT's and Solace's spellings, compiled to one form.

The compiled form is stored on flash, so it never changes. It is the filter's own
text with these bytes, which UTF-8 does not use, in place of the special characters:

    FC  the rest of this level: `+` and `*` become FC, and `abc*` becomes abc FC
    FD  zero or more levels: `#` becomes FD, and `>` becomes FC / FD
    FE  in first place, an exception: `!`
"""

from midge.compat import const
from midge.kernels import check_text, follow

MQTT = const(1)  # + and #
SMF = const(2)  # *, abc*, > and !
EITHER = const(3)


def check_topic(topic: bytes, bytes_max: int, levels_max: int) -> bool:
    """Tell whether a topic may be published to."""
    shape = check_text(topic, 0, len(topic))
    return 0 < len(topic) <= bytes_max and 0 <= shape < levels_max << 1 and not shape & 1


def compile_filter(text: bytes, dialect: int) -> bytes:
    """Return a filter's compiled form, or raise ValueError with the reason."""
    if check_text(text, 0, len(text)) < 0:
        raise ValueError("a filter must be UTF-8 without NUL")
    exception = b""
    if dialect & SMF and text.startswith(b"!"):
        exception, text = b"\xfe", text[1:]
    if not text:
        raise ValueError("a filter cannot be empty")
    levels = text.split(b"/")
    for index, level in enumerate(levels):
        last = index == len(levels) - 1
        if dialect & MQTT and (b"+" in level or b"#" in level):
            if level == b"+":
                level = b"\xfc"
            elif level == b"#" and last:
                level = b"\xfd"
            else:
                raise ValueError("+ and # must fill a level, and # must come last")
        elif dialect & SMF:
            if level.endswith(b"*"):
                level = level[:-1] + b"\xfc"
            elif level == b">" and last:
                level = b"\xfc/\xfd"
        levels[index] = level
    return exception + b"/".join(levels)


def is_exact(compiled: bytes) -> bool:
    """Whether the filter is just a topic, with no wildcard and no `!`."""
    return max(compiled) < 0xFC


def is_exception(compiled: bytes) -> bool:
    return compiled[0] == 0xFE


def matches(compiled: bytes, topic: bytes) -> bool:
    """Whether one filter matches a topic. An exception matches nothing by itself."""
    return not is_exception(compiled) and matches_at(compiled + b"\xff", 0, topic)


def matches_at(text: bytes, at: int, topic: bytes) -> bool:
    """Whether the filter that runs from text[at] to the next FF matches a topic."""
    if text[at] >= 0xFC and topic.startswith(b"$"):
        return False
    return follow(text, at, topic, 0, len(topic)) > len(topic)


def filter_text(compiled: bytes) -> bytes:
    """Spell a filter for display, in MQTT's way where MQTT has one."""
    start = int(is_exception(compiled))
    levels = [b"+" if level == b"\xfc" else level for level in compiled[start:].split(b"/")]
    return b"!" * start + b"/".join(levels).replace(b"\xfc", b"*").replace(b"\xfd", b"#")
