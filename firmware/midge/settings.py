"""Checks a node's settings and fills in what they leave open, before anything is opened.

The schema is made of constant tuples, which frozen code keeps in flash. A message names the key
and the cause. It never repeats free text, which might be a secret.
"""

from midge.compat import TYPE_CHECKING, Any, Mapping, const
from midge.errors import MidgeError
from midge.topics.filters import EITHER, compile_filter

if TYPE_CHECKING:
    from typing import Literal, NotRequired, TypeAlias, TypedDict

    # A part of the settings, with the keys that SCHEMA gives it.
    Table: TypeAlias = dict[str, Any]
    Rule: TypeAlias = tuple[Any, ...]

    class Settings(TypedDict):
        """What normalise() returns."""

        name: str
        role: Literal["board", "bridge"]  # A bridge attaches its links itself, once it runs.
        health: bool
        store: Table
        limits: dict[str, int]
        listeners: list[Table]  # Each has a host and a port.
        board: NotRequired[str]
        watchdog: NotRequired[int]
        wifi: NotRequired[Table]
        ntp: NotRequired[str]
        users: NotRequired[list[Table]]
        vpns: NotRequired[list[Table]]
        messaging: NotRequired[bool]
        queues: NotRequired[list[Table]]
        replay: NotRequired[Table]
        uplink: NotRequired[Table]
        downlinks: NotRequired[list[Table]]
        upstreams: NotRequired[list[Table]]  # Each has the defaults of _complete_upstream().


# A rule is a tuple that starts with its kind. The comments say what follows the kind.
_NUMBER = const("number")  # the least value, and the greatest or None
_TEXT = const("text")  # the least and the most bytes
_CHOICE = const("choice")  # the words to choose from
_LIST = const("list")  # the rule for each item
_MAP = const("map")  # the rule for each value, in a table whose keys are names
_TABLE = const("table")  # the keys that must be there, then a key and its rule for each key
_BY_TYPE = const("by type")  # a type and the rule for a table of that type, for each type

_FLAG = const(("flag",))
_NAME = const(("name",))
_FILTER = const(("filter",))
_DEVICE = const(("device",))  # a path, or an open file's descriptor
_URL = const(("url",))
_PREFIX = const(("prefix",))
_ANYTHING = const(("anything",))

_COUNT = const((_NUMBER, 0, None))
_POSITIVE = const((_NUMBER, 1, None))
_PORT = const((_NUMBER, 0, 65535))  # 0 takes any free port
_BAUD = const((_NUMBER, 2400, 12_000_000))
_WORDS = const((_TEXT, 1, 65535))
_KEY = const((_TEXT, 16, 65535))
_SSID = const((_TEXT, 1, 32))
_FILTERS = const((_LIST, _FILTER))
_WHEN_FULL = const((_CHOICE, "skip", "refuse", "drop_oldest"))

# The formatter would give most of these rows a line for each word.
# fmt: off
_LIMITS = const((
    _TABLE, "",
    ("clients", _POSITIVE), ("sessions", _COUNT), ("retained", _COUNT),
    ("subscriptions", _POSITIVE), ("filter_bytes", _POSITIVE),
    ("queues", _COUNT), ("consumers", _COUNT),
    ("packet_bytes", (_NUMBER, 128, 1 << 28)), ("buffer_bytes", (_NUMBER, 128, 1 << 28)),
    ("burst_bytes", _COUNT), ("send_bytes", (_NUMBER, 32, 1 << 28)),
    ("topic_bytes", (_NUMBER, 1, 65535)), ("topic_levels", (_NUMBER, 1, 65535)),
    ("window", (_NUMBER, 1, 65535)), ("topic_aliases", (_NUMBER, 0, 65535)),
    ("connect_seconds", (_NUMBER, 1, 65535)), ("keepalive_seconds", (_NUMBER, 0, 65535)),
    ("turn_records", _POSITIVE), ("lazy_seconds", (_NUMBER, 0, 86400)),
    ("backlog_percent", (_NUMBER, 1, 100)), ("application_bytes", _COUNT),
))
_LISTENER = const((
    _TABLE, "",
    ("host", _WORDS), ("port", _PORT), ("anonymous", _FLAG), ("vpn", _NAME),
    ("tls", _ANYTHING), ("websocket", _FLAG), ("origins", (_LIST, _WORDS)),
))
_WIFI = const((
    _TABLE, "",
    ("ssid", _SSID), ("password", (_TEXT, 0, 64)), ("country", (_TEXT, 2, 2)), ("ntp", _WORDS),
    ("access_point", (_TABLE, "ssid password", ("ssid", _SSID), ("password", (_TEXT, 8, 64)))),
))
_USER = const((
    _TABLE, "name",
    ("name", _WORDS), ("password", _WORDS), ("admin", _FLAG), ("vpn", _NAME),
    ("publish", _FILTERS), ("subscribe", _FILTERS), ("client_ids", (_LIST, _WORDS)),
))
_VPN = const((
    _TABLE, "name",
    ("name", _NAME), ("size", _POSITIVE),
    ("retained", _COUNT), ("subscriptions", _COUNT), ("sessions", _COUNT),
))
_QUEUE = const((
    _TABLE, "name",
    ("name", _WORDS), ("filters", _FILTERS), ("vpn", _NAME), ("exclusive", _FLAG),
    ("window", _POSITIVE), ("max_redeliveries", (_NUMBER, 0, 250)), ("ttl", _POSITIVE),
    ("dead", (_TEXT, 0, 65535)), ("quota", _POSITIVE), ("when_full", _WHEN_FULL),
    ("last_value", _FLAG),
))

_CONSOLE = const(("console", (_TABLE, "", ("baud", _BAUD), ("ring", (_NUMBER, 128, None)))))
_UART = const((
    "uart", (_TABLE, "id tx rx", ("id", _COUNT), ("tx", _COUNT), ("rx", _COUNT), ("baud", _BAUD)),
))
_SERIAL = const(("serial", (_TABLE, "device", ("device", _DEVICE), ("baud", _BAUD))))
_UDP_PARENT = const(("udp", (_TABLE, "host key", ("host", _WORDS), ("port", _PORT), ("key", _KEY))))
_UDP_CHILDREN = const((
    "udp", (
        _TABLE, "keys",
        ("host", _WORDS), ("port", _PORT), ("keys", (_MAP, _KEY)),
        ("old_keys", (_MAP, (_LIST, _KEY))),
    ),
))
# This one holds a Link object, which a simulation or an application has made.
_READY_MADE = const(("link", (_TABLE, "link", ("link", _ANYTHING))))
_UPLINK = const((
    _TABLE, "",
    ("via", (_LIST, (_BY_TYPE, _CONSOLE, _UART, _SERIAL, _UDP_PARENT, _READY_MADE))),
    ("export", _FILTERS), ("state", _FILTERS), ("quota", _POSITIVE), ("when_full", _WHEN_FULL),
))
_UPSTREAM = const((
    _TABLE, "url",
    ("name", _NAME), ("url", _URL), ("fallbacks", (_LIST, _URL)),
    ("protocol", (_CHOICE, "5", "3.1.1")), ("client_id", (_TEXT, 1, 200)),
    ("keepalive", (_NUMBER, 1, 65535)), ("username", _WORDS), ("password", (_TEXT, 0, 65535)),
    ("ca_file", _WORDS), ("cert_file", _WORDS), ("key_file", _WORDS),
    ("export", _FILTERS), ("import", _FILTERS), ("follow_subscriptions", _FLAG),
    ("prefix", _PREFIX), ("presence", _FLAG),
    ("rewrite", (_LIST, (_TABLE, "local remote", ("local", _PREFIX), ("remote", _PREFIX)))),
    ("preset", (_CHOICE, "home-assistant")), ("state", _FILTERS), ("history_prefix", _PREFIX),
    ("history_after", (_NUMBER, 5, 0)),
    ("window", (_NUMBER, 1, 1000)), ("drain_rate", (_NUMBER, 0, 1_000_000)),
    ("quota", _POSITIVE), ("when_full", _WHEN_FULL),
))

SCHEMA: "Rule" = (
    _TABLE, "",
    ("name", _NAME),
    ("role", (_CHOICE, "board", "bridge")),
    ("board", _WORDS),
    ("health", _FLAG),
    ("store", (_TABLE, "", ("path", _WORDS), ("size", (_NUMBER, 65536, None)))),
    ("limits", _LIMITS),
    ("listeners", (_LIST, _LISTENER)),
    ("watchdog", (_NUMBER, 0, 3600)),
    ("wifi", _WIFI),
    ("ntp", _WORDS),
    ("users", (_LIST, _USER)),
    ("vpns", (_LIST, _VPN)),
    ("messaging", _FLAG),
    ("queues", (_LIST, _QUEUE)),
    ("replay", (_TABLE, "filters", ("filters", _FILTERS), ("quota", _POSITIVE))),
    ("uplink", _UPLINK),
    ("downlinks", (_LIST, (_BY_TYPE, _UART, _SERIAL, _UDP_CHILDREN, _READY_MADE))),
    ("upstreams", (_LIST, _UPSTREAM)),
)
# fmt: on


class Address:
    """An upstream broker's URL, taken apart. It prints without its login."""

    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        self.url, self.scheme = url, scheme.lower()
        place = rest.split("/")[0].split("?")[0]
        self.path = rest[len(place) :]
        login, _, place = place.rpartition("@")
        self.username, _, self.password = [_unquote(part) for part in login.partition(":")]
        host, _, port = place[1:].partition("]") if place[:1] == "[" else place.partition(":")
        self.host, port = host.lower(), port.lstrip(":")
        self.uses_tls = self.scheme in ("mqtts", "wss")
        default = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}.get(self.scheme, 0)
        self.port = int(port) if port.isdigit() else 0 if port else default
        has_path = "#" in rest or (self.scheme[:1] == "m" and self.path not in ("", "/"))
        has_host = all(0 < len(label) < 64 for label in host.rstrip(".").split("."))
        if has_path or not (default and has_host and 0 < self.port < 65536):
            raise ValueError("write it as mqtt://HOST:PORT, or with mqtts://, ws:// or wss://")

    def __repr__(self) -> str:
        host = "[%s]" % self.host if ":" in self.host else self.host
        return "%s://%s:%d" % (self.scheme, host, self.port)


def _unquote(text: str) -> str:
    plain, *escaped = text.encode().split(b"%")
    for part in escaped:
        is_code = len(part) > 1 and not part[:2].strip(b"0123456789abcdefABCDEF")
        plain += bytes((int(part[:2].decode(), 16),)) + part[2:] if is_code else b"%" + part
    return plain.decode()


def normalise(given: Mapping[str, Any]) -> "Settings":
    """Return the settings with their defaults, or raise MidgeError. `given` stays as it is."""
    _require(isinstance(given, dict), "settings", "must be a dict")
    settings: Any = {"name": "midge", "role": "board", "health": True, "store": {}, "limits": {}}
    for key, value in given.items():
        if value is not None:
            settings[key] = value
    _check(settings, SCHEMA, "")

    listeners = settings.get("listeners", ())
    settings["listeners"] = []
    for listener in listeners:
        is_plain = not (listener.get("tls") or listener.get("websocket"))
        _require(is_plain, "listeners", "only a bridge serves TLS and WebSocket")
        settings["listeners"].append(dict({"host": "127.0.0.1", "port": 1883}, **listener))
    if "wifi" in settings:
        wifi = settings["wifi"]
        _require("ssid" in wifi or "access_point" in wifi, "wifi.ssid", "missing; add it")
        if "ntp" in wifi:
            settings["ntp"] = wifi["ntp"]
    if settings.get("upstreams"):
        settings["upstreams"] = [
            _complete_upstream(each, settings) for each in settings["upstreams"]
        ]
        _names(settings, "upstreams")
    port = settings.get("ntp", "").partition(":")[2] or "123"
    _require(port.isdigit() and 0 < int(port) < 65536, "ntp", "must be HOST or HOST:PORT")
    _check_access(settings)
    return settings  # type: ignore[no-any-return]


def _complete_upstream(given: "Table", settings: "Table") -> "Table":
    table: Table = {"name": "upstream", "fallbacks": [], "keepalive": 30, "window": 100}
    table.update({"export": ["#"], "import": [], "follow_subscriptions": True, "presence": True})
    table.update({"prefix": "", "rewrite": [], "drain_rate": 250})
    if "preset" in given:
        table.update({"state": [], "history_prefix": "history/", "history_after": 60})
    for key, value in given.items():
        table[key] = list(value) if isinstance(value, tuple) else value
    place, first = "upstreams." + table["name"], Address(table["url"])
    _require(table["prefix"][:1] != "$", place, "a prefix cannot start with $; use rewrite")
    table["prefix"] = _as_levels(table["prefix"])
    _require("preset" in table or "state" not in table, place, "state needs a preset")
    if "preset" in table:
        history = table["history_prefix"] = _as_levels(table["history_prefix"])
        _require(history[:1] not in "$", place, "history_prefix cannot be empty or start with $")
    table["rewrite"] = [
        {side: _as_levels(rule[side]) for side in rule} for rule in table["rewrite"]
    ]
    rules = table["rewrite"] + [{"local": "", "remote": table["prefix"]}]
    for side in "local", "remote":
        is_clear = len({rule[side] for rule in rules}) == len(rules)
        _require(is_clear, place, "prefix and each rewrite need a %s prefix of their own" % side)
    has_username = "username" in table or first.username
    _require(has_username or "password" not in table, place, "a password needs a username")
    _require("cert_file" in table or "key_file" not in table, place, "key_file needs cert_file")
    if not first.uses_tls and ("ca_file" in table or "cert_file" in table):
        _refuse(place, "certificates need a url that starts with mqtts:// or wss://")
    for address in [first] + [Address(url) for url in table["fallbacks"]]:
        _require(
            address.uses_tls or not first.uses_tls,
            place,
            "url uses TLS, so every fallback must too",
        )
        if settings["role"] == "board":
            _require(address.scheme[:1] == "m", place, "only a bridge speaks WebSocket")
            _require("ca_file" in table or not address.uses_tls, place, "mqtts:// needs a ca_file")
            # Certificates have dates, and only a date gives the age of a child's message.
            if (address.uses_tls or "preset" in table) and "ssid" in settings.get("wifi", ()):
                settings.setdefault("ntp", "pool.ntp.org")
    uplink = settings.get("uplink", {"export": []})
    is_cable = uplink.get("export") == [] and all(
        via["type"] != "udp" for via in uplink.get("via", ())
    )
    _require(is_cable, place, "only the root of a mesh has upstreams; remove [uplink]")
    return table


def _as_levels(prefix: str) -> str:
    return prefix + "/" if prefix and not prefix.endswith("/") else prefix


def _check_access(settings: Mapping[str, Any]) -> None:
    """Raise MidgeError unless the users, the VPNs and whatever names them agree."""
    users, vpns = _names(settings, "users"), _names(settings, "vpns")
    for section in ("users", "listeners", "queues"):
        for number, table in enumerate(settings.get(section, ())):
            place = "%s[%d]" % (section, number + 1)
            if "vpn" in table and table["vpn"] not in vpns:
                _refuse(place, "there is no VPN called %s; add it to vpns" % table["vpn"])
            if section == "users":
                _check_user(table, place)
            elif section == "listeners" and not (users or table.get("anonymous")):
                cause = "%s is open to the network; add users, or set anonymous = true"
                _require(_is_loopback(table["host"]), place, cause % table["host"])


def _is_loopback(host: str) -> bool:
    is_numeric = host.replace(".", "").isdigit()
    return host in ("localhost", "::1") or (is_numeric and host.startswith("127."))


def _names(settings: Mapping[str, Any], section: str) -> list[str]:
    names = [table["name"] for table in settings.get(section, ())]
    _require(len(set(names)) == len(names), section, "give each a name of its own")
    return names


def _check_user(user: "Table", place: str) -> None:
    if user["name"] == "anonymous":
        for key in user:
            is_rule = key in ("name", "publish", "subscribe")
            _require(is_rule, place, "anonymous holds only publish and subscribe rules")
    else:
        _require(user["name"][0] != "$", place, "choose a name that does not start with $")
        _require("password" in user, place, "add a password, which `midge passwd` makes")
        is_both = user.get("admin") and "vpn" in user
        _require(not is_both, place, "an admin is in no VPN; remove admin or vpn")


def _check(value: Any, rule: "Rule", place: str) -> None:
    kind = rule[0]
    if kind == _LIST:
        _require(isinstance(value, (list, tuple)), place, "must be a list")
        for number, item in enumerate(value):  # Counted from 1, as a reader of a file counts.
            _check(item, rule[1], "%s[%d]" % (place, number + 1))
    elif kind in (_TABLE, _BY_TYPE, _MAP):
        _require(isinstance(value, dict), place, "must be a dict")
        _check_table(value, rule, place and place + ".")
    elif cause := _fault_in(value, rule):
        _refuse(place, cause)


def _check_table(table: "Table", rule: "Rule", prefix: str) -> None:
    has_type = rule[0] == _BY_TYPE
    if has_type:
        rule = _look_up(table.get("type"), rule[1:], prefix + "type", "must be one of ")
    for key, value in table.items():
        place = prefix + str(key)
        if rule[0] == _MAP:
            _check(key, _NAME, place)
            _check(value, rule[1], place)
        elif place in ("web", "zeromq"):
            _refuse(place, "only `midge bridge` has this")
        elif not (has_type and key == "type"):
            _check(value, _look_up(key, rule[2:], place, "unknown key; use "), place)
    for key in rule[1].split() if rule[0] == _TABLE else ():
        _require(key in table, prefix + key, "missing; add it")


def _look_up(key: object, rows: "tuple[tuple[str, Rule], ...]", place: str, cause: str) -> "Rule":
    for name, rule in rows:
        if name == key:
            return rule
    raise MidgeError("%s: %s%s" % (place, cause, ", ".join([row[0] for row in rows])))


def _fault_in(value: Any, rule: "Rule") -> str:
    """Return what is wrong with a single value, or "" if nothing is."""
    kind = rule[0]
    if rule == _ANYTHING or (rule == _DEVICE and type(value) is int):
        return ""
    if rule == _FLAG:
        return "" if type(value) is bool else "must be True or False"
    if kind == _NUMBER:
        if type(value) is not int:
            return "must be a whole number"
        if value < rule[1]:
            return "is %d, but must be at least %d" % (value, rule[1])
        if rule[2] and value > rule[2]:
            return "is %d, but must be at most %d" % (value, rule[2])
    elif not isinstance(value, str):
        return "must be text"
    elif kind == _CHOICE and value not in rule[1:]:
        return "is %r, but must be one of %s" % (value, ", ".join(rule[1:]))
    elif kind == _TEXT and not rule[1] <= len(value.encode()) <= rule[2]:
        return "has %d bytes, but must have %d to %d" % (len(value.encode()), rule[1], rule[2])
    elif rule == _NAME and not is_name(value):
        return "use up to 32 letters, digits, '-', '_' or '.', starting with no sign"
    elif rule == _PREFIX and any(sign in value for sign in "+#\0"):
        return 'give plain topic levels, such as "site/north"'
    elif rule in (_FILTER, _URL):
        try:
            Address(value) if rule == _URL else compile_filter(value.encode(), EITHER)
        except ValueError as error:
            return str(error)
    return ""


def is_name(text: str) -> bool:
    """Return whether a node or a VPN may have that name."""
    for sign in text:
        if not ("a" <= sign <= "z" or "A" <= sign <= "Z" or "0" <= sign <= "9" or sign in "-_."):
            return False
    return 0 < len(text) <= 32 and text[0] not in "-_."


def _require(condition: object, place: str, cause: str) -> None:
    if not condition:
        _refuse(place, cause)


def _refuse(place: str, cause: str) -> None:
    raise MidgeError("%s: %s" % (place, cause))
