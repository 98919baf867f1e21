"""What the handler of an $admin command is given.

A feature puts its handlers in node.hooks.commands, by name. A handler takes a Request, and returns
its result or raises MidgeError. features/admin.py carries both over MQTT. A handler whose name has
no slash gets every command that starts with that level, and can load its code when the first comes.
"""

from midge.cbor import dumps
from midge.compat import TYPE_CHECKING, Any, Callable, Mapping
from midge.errors import MidgeError
from midge.store.backlog import Backlog
from midge.topics.filters import filter_text
from midge.topics.trie import Trie

if TYPE_CHECKING:
    from typing import Protocol, TypeAlias, TypeVar

    _T = TypeVar("_T")
    Row: TypeAlias = dict[str, Any]

    class Caller(Protocol):
        is_open: bool


class Request:
    name: str
    arguments: "Row"

    def __init__(
        self, client: "Caller", reply: "Callable[[Row], None]", trie: Trie, buffer_bytes: int
    ) -> None:
        self.client = client
        self.reply = reply  # A handler may keep it, to send more replies after its result.
        self._trie = trie
        self._buffer_bytes = buffer_bytes

    def get(self, name: str, kind: "type[_T]", default: "_T | None" = None) -> "_T":
        """Return an argument of that type. Without a default it is required."""
        value = self.arguments.get(name, default)
        if not isinstance(value, kind):
            raise MidgeError("the argument %r must be of type %s" % (name, kind.__name__))
        return value

    def page(self, table: "Mapping[bytes, _T]", to_row: "Callable[[_T], Row]") -> "Row":
        """Return the rows that fit the node's buffer, and as "next" where to go on, or None."""
        after, rows, room = self.get("after", bytes, b""), [], self._buffer_bytes // 2
        for name in sorted(table):
            if name > after:
                rows.append(to_row(table[name]))
                room -= len(dumps(rows[-1]))
                if room < 0:
                    return {"rows": rows, "next": name}
        return {"rows": rows, "next": None}

    def describe(self, backlog: Backlog, is_hidden: Callable[[bytes], bool] | None = None) -> "Row":
        """Return a backlog's row. By default it hides the filter that is only its own address."""
        filters, room = [], self._buffer_bytes // 4
        for compiled, _, _ in self._trie.filters(backlog.id):
            if room < 0:
                filters.append("...")
                break
            if not (is_hidden(compiled) if is_hidden else compiled == backlog.name):
                filters.append(filter_text(compiled).replace(b"!\0", b"").decode())
                room -= len(compiled)
        return {
            "name": backlog.name.decode(),
            "messages": backlog.count,
            "bytes": backlog.size,
            "quota": backlog.quota,
            "filters": filters,
        }
