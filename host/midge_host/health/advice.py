"""What to do about each finding.

A remedy must be one that the reader can carry out, and must say so if it discards anything. None
may reach beyond the node: clearing a retained topic, for one, clears it upstream too.
"""

THERE = "\0"  # This stands for the options that take a command to the node concerned.

SEEN = "Run `midge seen` once you have taken note."
STORE = "Bring back the consumer of the largest backlog, or raise store.size if there is room."
DISK = "Free some space on that disk, or bring back the consumer of the largest backlog."
BUDGET = "Publish less often, or retain and export fewer of those topics."
WEAR = "Send frequent readings at QoS 0, or let only the uplink keep them."
MEMORY = "Turn a feature off, make the application smaller, or use a board with more RAM."
UNCLAIMED = f"Put it back in the settings. Or discard them, with `midge forget NAME{THERE}`."

RECONNECT = {
    "uplink": "Messages wait on flash. Check the bridge, and the cable or the network and key.",
    "downlink": "Check that board's power, and its cable or network.",
    "upstream": "Messages wait in the store. Check the broker's address, login and certificate.",
    "cable": "The bridge keeps trying. `midge ports` lists what is plugged in.",
}

_DRAIN = {
    "session": (
        "Reconnect that client. If it is gone for good, "
        f"`midge queue remove-session CLIENT_ID{THERE}` discards what waits for it."
    ),
    "queue": "Start its consumer, or raise its quota.",
    "uplink": "Connect the board to its bridge, or collect the messages with `midge pull`.",
    "downlink": "Bring that board back.",
    "upstream": "Bring that broker back, or raise its quota and store.size.",
}
_PREVENT = {
    "session": "That client was away for too long, or reads too slowly.",
    "queue": "Keep its consumer running, or raise its quota.",
    "uplink": "For a longer outage, export less, or raise the uplink's quota or store.size.",
    "downlink": "That board was away for too long.",
    "upstream": "To ride out a longer outage, raise that upstream's quota and store.size.",
    "retained": "Retain fewer topics here; if the settings lower limits.retained, raise it.",
    "import": "They exceeded the bridge's limits, or came while only clean sessions wanted them.",
    "others": "Those clients were away for too long, or read too slowly.",
}


def _beyond(limit: str, otherwise: str) -> str:
    """A node measures its limits, so a setting can lower one but never raise it beyond that."""
    return f"If the settings lower limits.{limit}, raise it. Otherwise {otherwise}."


_ELSEWHERE = "move some clients to the bridge or another board"
_FEWER_FILTERS = _beyond("subscriptions", "use fewer filters, with wildcards")
_DEAD = f"`midge queue browse dead{THERE}` shows them."

# By counter: what it counts, and the remedy.
COUNTED = {
    "store/failed": ("failed writes to the store", "Free some disk space, or replace the flash."),
    "store/worn": ("worn-out segments in the store", "Drain it, and replace the flash."),
    "dropped/wear": ("QoS 0 messages dropped to spare the flash", BUDGET),
    "store/damaged": ("damage found in the store", "`midge store` checks a copy of it."),
    "store/unreadable": ("unreadable segments in the store", "A restart tries them again."),
    "store/too_large": (
        "the heap could not load all that the store holds",
        f"The rest stays on flash. `midge queue sessions{THERE}` lists the sessions; removing one "
        "discards its messages. Or give the board more heap, and restart it.",
    ),
    "heap/short": (
        "steps that found no heap, and were taken again",
        "If the application takes more than limits.application_bytes, raise that.",
    ),
    "board/crashed": ("a crash before this start", f"`midge logs{THERE}` shows it."),
    "link/wrong_key": ("a link's key is wrong", "Give both ends the same key for that name."),
    "link/refused": ("a link was refused", "Give each node its own name, and one parent."),
    "link/stray_spool": ("messages wait for a removed link", "Put the link back in the settings."),
    "link/dead": ("messages too large for a link", _DEAD),
    "link/waiting": (
        "a link waits for room in `dead`",
        f"{_DEAD} Then discard them, with `midge queue purge dead{THERE}`.",
    ),
    "link/filter_refused": ("no room for a link's filter", _FEWER_FILTERS),
    "dropped/misnamed_report": (
        "two nodes report under one name",
        "Give each its own name. If a board has moved, `midge forget NAME` frees its name, "
        "and discards what waits for it.",
    ),
    "dropped/inbox_contested": (
        "replies for a client id that two users hold on different nodes",
        "Give one of them another client id.",
    ),
    "dropped/too_many_nodes": ("too many nodes behind one board", "`midge forget` retired ones."),
    "wifi/failed": ("cannot join the Wi-Fi network", "Check wifi.ssid and wifi.password."),
    "login/failed": ("failed logins", "Check the clients' user names and passwords."),
    "application/error": ("the application raised", f"`midge logs{THERE}` shows where."),
    "refused/forbidden": ("refusals by the access rules", "Check that user's rules."),
    "refused/store_full": ("refusals by a full store", STORE),
    "refused/backlog_full": (
        "refusals by a full backlog",
        "Bring its consumer back, or raise its quota.",
    ),
    "refused/clients": ("clients turned away", _beyond("clients", _ELSEWHERE)),
    "refused/sessions": (
        "clients let in without the persistent session that they asked for",
        f"`midge queue sessions{THERE}` shows who holds them. " + _beyond("sessions", _ELSEWHERE),
    ),
    "session/gave_way": (
        "absent sessions removed to make room",
        "Give each client the same id at every start, or a clean session.",
    ),
    "refused/connect_size": ("logins too large", "Shorten that client's will, id or password."),
    "refused/will_storage": (
        "wills that a power cut would lose",
        "Shorten that client's will, or make room in the store.",
    ),
    "refused/subscriptions": ("subscriptions refused", _FEWER_FILTERS),
    "refused/retained_limit": ("retained topics refused", _PREVENT["retained"]),
    "refused/packet_size": ("packets too large", _beyond("packet_bytes", "send less at once")),
    "refused/memory": ("the heap ran out", MEMORY),
}


def on_a_full_disk(remedy: str) -> str:
    """A larger store is no remedy where the disk is what limits it."""
    return remedy if "store.size" not in remedy else DISK + f" {SEEN}" * remedy.endswith(SEEN)


def drain(kind: str) -> str:
    return _DRAIN.get(kind, "Its subscriber is not keeping up.")


def after_loss(kind: str) -> str:
    return _PREVENT.get(kind, "That subscriber reads too slowly.")
