"""The kinds of backlog. A durable backlog is stored with the letter of its kind.

A module declares its kind once, as it is imported, so that the host can name the kind with no
node running. At start-up the module takes its recovered backlogs from node.backlogs(letter).
Stores and released boards have these letters, so a letter never changes.
"""

from midge.compat import const

_RESERVED = const(b"-*CIT")  # Health reports use these for links and losses that have no backlog.

# For each letter, the word that people are shown, and whether its backlogs have destinations.
KINDS: "dict[bytes, tuple[str, bool]]" = {}


def declare(letter: bytes, word: str, has_destinations: bool = True) -> bytes:
    """Declare a kind, and return its letter. A kind without destinations only keeps records."""
    kind = word, has_destinations
    if len(letter) != 1 or letter in _RESERVED or KINDS.setdefault(letter, kind) != kind:
        raise ValueError("%r is not a free letter for the kind of backlog %r" % (letter, word))
    return letter


def has_destinations(letter: bytes) -> bool:
    """A kind that no loaded module declares is taken to have them, so its messages are shown."""
    return letter not in KINDS or KINDS[letter][1]


# These are declared here because modules other than their owners need them too.
SESSION = declare(b"S", "session")
UPLINK = declare(b"U", "uplink")
DOWNLINK = declare(b"D", "downlink")
UPSTREAM = declare(b"B", "upstream")
QUEUE = declare(b"Q", "queue")
NOTES = declare(b"N", "notes", has_destinations=False)
# One is named after each store that was restored here, and its marks say how far that has got. The
# one with no name has this store's own name as its settings.
RESTORE = declare(b"P", "restore", has_destinations=False)
