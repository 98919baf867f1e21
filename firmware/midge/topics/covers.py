"""Whether one filter makes another redundant."""

from midge.topics.filters import is_exception


def covers(wide: bytes, narrow: bytes) -> bool:
    """Whether `wide` matches every topic that `narrow` does. False if either is an exception."""
    if is_exception(wide) or is_exception(narrow) or (wide[0] >= 0xFC and narrow[:1] == b"$"):
        return False
    # Every topic has a first level, so # is the same filter as +/#.
    levels = (b"\xfc/\xfd" if narrow == b"\xfd" else narrow).split(b"/")
    patterns = wide.split(b"/")
    for index, pattern in enumerate(patterns):
        if pattern == b"\xfd":
            return True
        if index == len(levels) or levels[index] == b"\xfd":
            return False
        level = levels[index]
        if level != pattern and not (pattern.endswith(b"\xfc") and level.startswith(pattern[:-1])):
            return False
    return len(patterns) == len(levels)
