"""Works out which of a board's files a deploy has to change, and refuses what cannot work."""

import hashlib
import json
from pathlib import Path
from typing import Any

from midge_host.build import firmware
from midge_host.cli.remote.board import RemoteBoard
from midge_host.common.boards import identify, load_board
from midge_host.common.errors import CommandError, Exit
from midge_host.flashing import plan
from midge_host.settings import NodeSettings
from midge_host.settings.for_board import for_board
from midge_host.settings.for_simulator import for_simulator
from midge_host.settings.root import Settings

_PACKAGE = "/lib/midge"
_LEAST_LIMITS = {"topic_levels": 4, "topic_bytes": 28}  # for $admin/board/store/add_piece

Files = dict[str, bytes | None]  # None removes a file.


def present_settings(board: RemoteBoard) -> NodeSettings:
    settings: NodeSettings = json.loads(board.read(plan.SETTINGS) or "{}")
    return settings


def changes(board: RemoteBoard, file: Settings | None, app: Path | None, no_app: bool) -> Files:
    """With no file the settings stay, and with no app the application does, unless no_app."""
    architecture = firmware.architecture_of(board.about["mpy"])
    settings = before = present_settings(board)
    wanted = plan.application_files(app, architecture)
    installed = [path for path, _ in board.sizes(plan.APPLICATION)]
    stale = [path for path in installed if path not in wanted] if app or no_app else []
    if file:
        settings = _fitted(board, file, before)
        _check_way_in(board, settings)
        keep_old_keys(before, settings)
        wanted |= plan.start_files(settings)
        del wanted[plan.MAIN]
        stale += [path for path, _ in board.sizes(plan.CERTIFICATES) if path not in wanted]
        if json.loads(wanted[plan.SETTINGS]) == before:  # Their text may differ.
            del wanted[plan.SETTINGS]
    code = [wanted[path] for path in wanted if path.startswith(plan.APPLICATION)]
    wanted |= modules_to_add(board, architecture, settings, code)
    changed = {path: data for path, data in wanted.items() if not _has(board, path, data)}
    return {**changed, **dict.fromkeys(stale)}


def without_old_keys(parent: RemoteBoard, children: dict[str, Settings]) -> Files:
    """Return the change by which a parent refuses the keys that these children no longer have."""
    settings, files = present_settings(parent), {}
    for link in _udp(settings):
        for name in link.get("old_keys", {}).keys() & children:
            carriers = children[name].for_broker().get("uplink", {}).get("via", ())
            if any(carrier.get("key") == link["keys"][name] for carrier in carriers):
                del link["old_keys"][name]
                if not link["old_keys"]:
                    del link["old_keys"]
                files = {plan.SETTINGS: plan.settings_file(settings)}
    return dict(files)


def _has(board: RemoteBoard, path: str, content: bytes) -> bool:
    return board.digest(path) == hashlib.sha256(content).hexdigest()


def _fitted(board: RemoteBoard, file: Settings, before: NodeSettings) -> NodeSettings:
    if file.name not in (None, board.name):
        text = f"these settings are for {file.name}, but the board is {board.name}"
        raise CommandError(f"{text}; only `midge flash` renames a board", Exit.USAGE)
    file = file.model_copy(update={"name": board.name})
    named = load_board(file.board) if file.board else None
    if board.is_simulated:
        model = load_board(before["board"]) if "board" in before else named
        return for_simulator(file, None, model)
    found = identify(board.about["machine"])
    if named and found and named != found:
        raise CommandError(
            f"the settings are for {named.a_title}, but {board.name} is {found.a_title}"
        )
    if not (model := named or found):
        raise CommandError(f"no profile for {board.name}; name the nearest, as board = ...")
    return for_board(file.for_broker(), model)


def _check_way_in(board: RemoteBoard, settings: NodeSettings) -> None:
    """A trial is passed by any client or upstream broker, though neither can deploy again."""
    for name, least in _LEAST_LIMITS.items():
        if settings["limits"].get(name, least) < least:
            raise CommandError(f"limits.{name} must be {least} or more, or no command could follow")
    users = settings.get("users", ())
    has_admin = any(user.get("admin") for user in users) or (board.is_simulated and not users)
    carriers = {carrier["type"] for carrier in settings.get("uplink", {}).get("via", ())}
    has_parent = (board.target.node or carriers - {"console"}) and not settings.get("upstreams")
    if not (board.target.device or has_parent or (has_admin and settings.get("listeners"))):
        raise CommandError(
            f"with these settings only a cable could reach {board.name} again; give it a listener "
            "and a user with admin = true, or deploy them with --device"
        )


def _udp(settings: NodeSettings) -> list[dict[str, Any]]:
    return [link for link in settings.get("downlinks", ()) if link["type"] == "udp"]


def keep_old_keys(before: NodeSettings, settings: NodeSettings) -> None:
    """A child whose key changes here still has the old one, until it has had its own deploy."""
    earlier: dict[str, list[str]] = {}
    for link in _udp(before):
        for name, key in link["keys"].items():
            earlier.setdefault(name, []).extend([key, *link.get("old_keys", {}).get(name, ())])
    for link in _udp(settings):
        for name, key in link["keys"].items():
            if old := sorted(set(earlier.get(name, ())) - {key}):
                link.setdefault("old_keys", {})[name] = old


def modules_to_add(
    board: RemoteBoard, architecture: str, settings: NodeSettings, code: list[bytes]
) -> dict[str, bytes]:
    """Where Midge is installed as files, a board has only the modules that it has needed so far."""
    present = dict(board.sizes(_PACKAGE))
    needed = plan.package_files(architecture, settings, code) if present else {}
    missing = {path: code for path, code in needed.items() if path not in present}
    if missing and not all(_has(board, path, needed[path]) for path in needed.keys() & present):
        raise CommandError(
            f"{board.name} would need more of Midge's modules, but has another build of Midge; "
            "use `midge flash`"
        )
    return missing
