"""The $admin/board/... commands: a board's files, its log and its restart, from afar.

A board loads this when the first of them comes. No command keeps anything in the heap, and each is
safe to send again.
"""

import os
import sys

from midge.board import change, files
from midge.board.log import Log
from midge.board.trial import is_linked, restart
from midge.compat import TYPE_CHECKING, VERSION, Any, Callable, const
from midge.core.commands import Request
from midge.core.node import Node
from midge.errors import MidgeError

if TYPE_CHECKING:
    from midge.board import Hardware
    from midge.core.commands import Row

_REPLY_SECONDS = 0.3  # The reply to a restart has this long to leave.
_REASON_CHARACTERS = const(400)


def answer(request: Request, node: Node, hardware: "Hardware") -> object:
    if request.name.startswith("board/store/"):
        from midge.board import contents

        return contents.answer(request, node)
    command = _COMMANDS.get(request.name)
    if command is None:
        raise MidgeError("%s has no command %r" % (node.name, request.name))
    try:
        return command(request, node, hardware)
    except OSError as error:
        cause = "its flash is full" if error.args[0] == 28 else str(error)
        raise MidgeError("%s cannot do %s: %s" % (node.name, request.name, cause)) from None
    except (TypeError, LookupError):
        raise MidgeError("the arguments of %s make no sense" % request.name) from None


def _piece_bytes(node: Node) -> int:
    return node.limits.buffer_bytes // 4  # A request is in the heap several times over.


def _path(request: Request, hardware: "Hardware") -> str:
    return hardware.root + change.check_path(request.get("path", str))


def _is_keyed(neighbour: Any) -> bool:
    """Tell whether this is a parent that has just accepted our key."""
    link = neighbour.link if neighbour.leads_up and neighbour.online else None
    return bool(link and not link.trusted)


def _about(request: Request, node: Node, hardware: "Hardware") -> "Row":
    return {
        "name": node.name,
        "boot": node.clock.boot,
        "version": VERSION,
        "platform": sys.platform,
        "machine": getattr(sys.implementation, "_machine", ""),
        "mpy": getattr(sys.implementation, "_mpy", 0),
        "piece": _piece_bytes(node),
        "linked": is_linked(node),
        "keyed": any(map(_is_keyed, node.router.neighbours)),
        "on_trial": change.is_on_trial(hardware.root),
        "undone": change.why_undone(hardware.root)[-_REASON_CHARACTERS:],
    }


def _list(request: Request, node: Node, hardware: "Hardware") -> "Row":
    """A row is a name and a size, which is -1 for a folder."""
    folder = _path(request, hardware)
    names = os.listdir(folder) if files.size_of(folder) == -1 else ()
    return request.page(
        {name.encode(): name for name in names},
        lambda name: {"name": name, "size": files.size_of(folder + "/" + name)},
    )


def _digest(request: Request, node: Node, hardware: "Hardware") -> str | None:
    path = _path(request, hardware)
    return files.digest_of(path) if files.exists(path) else None


def _read(request: Request, node: Node, hardware: "Hardware") -> bytes | None:
    path = _path(request, hardware)
    if not files.exists(path):
        return None
    with open(path, "rb") as file:
        file.seek(request.get("offset", int))
        return file.read(_piece_bytes(node))


def _begin(request: Request, node: Node, hardware: "Hardware") -> int:
    """Return the bytes of flash that are free."""
    change.begin(hardware.root)
    figures = os.statvfs(hardware.root or "/")
    return figures[1] * figures[4]


def _stage(request: Request, node: Node, hardware: "Hardware") -> int:
    number, offset = request.get("number", int), request.get("offset", int)
    return change.stage(hardware.root, number, offset, request.get("data", bytes))


def _apply(request: Request, node: Node, hardware: "Hardware") -> None:
    change.schedule(hardware.root, request.get("digest", str))
    _restart(request, node, hardware)


def _restart(request: Request, node: Node, hardware: "Hardware") -> None:
    node.application.every(_REPLY_SECONDS, lambda: restart(node, hardware))


def _log(request: Request, node: Node, hardware: "Hardware") -> "Row":
    log = hardware.log = hardware.log or Log(node)  # Without an application there is none yet.
    start, text = log.read(request.get("start", int), _piece_bytes(node))
    return {"start": start, "text": text, "end": log.end, "boot": node.clock.boot}


_COMMANDS: "dict[str, Callable[[Request, Node, Hardware], object]]" = {
    "board/about": _about,
    "board/list": _list,
    "board/digest": _digest,
    "board/read": _read,
    "board/begin": _begin,
    "board/stage": _stage,
    "board/apply": _apply,
    "board/restart": _restart,
    "board/log": _log,
}
