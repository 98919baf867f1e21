"""Works out what of an archive a replacement is to get, and refuses what would not fit it."""

from typing import Any

from midge.core import losses
from midge.core.kinds import DOWNLINK, QUEUE, RESTORE, SESSION, UPSTREAM
from midge.settings import normalise
from midge.store.catalog import DEFINE_BYTES
from midge.store.chunks import CHUNK_OVERHEAD
from midge.store.records import MESSAGE_BYTES
from midge.store.repeats import FULL_BYTES_MAX, REPEAT_BYTES
from midge_host.cli.backup.archive import Archive, Backlog, Contents, Row
from midge_host.cli.remote.board import RemoteBoard
from midge_host.cli.remote.wanted import keep_old_keys
from midge_host.common.boards import identify
from midge_host.common.errors import CommandError, Exit
from midge_host.settings import NodeSettings
from midge_host.settings.for_board import for_board

# Wills, absences and the record of wear are about the old board's own connections and flash.
_LEFT_BEHIND = b"W", b"A", b"E"
_WITH_MARKS = DOWNLINK, losses.KIND, RESTORE  # Other marks name packets of long ago.
_SEGMENT_BYTES = 4096 - 256  # A header, a summary and an unused tail take the rest.
_SHIFT_BYTES = 9  # This says what number a restored message first had.
_HEAD_BYTES = 256  # A request or a record has this much besides a message's own fields.
_PINS = ("console", "uart")


def backlogs_of(contents: Contents) -> list[Backlog]:
    return [
        backlog.model_copy(update={} if backlog.kind in _WITH_MARKS else {"marks": []})
        for backlog in contents.backlogs
        if backlog.kind not in _LEFT_BEHIND and (backlog.kind != RESTORE or backlog.name)
    ]


def rows_of(contents: Contents, present: Contents, after: int) -> list[Row]:
    """Return the messages beyond a place, less all that the replacement knows better.

    A row's seq becomes its place in the restore, where each message has two.
    """
    brokers = {backlog.id for backlog in contents.backlogs if backlog.kind == UPSTREAM}
    ids = {backlog.id for backlog in backlogs_of(contents)}
    known = {(row.boot, row.number, row.retain) for row in present.rows}
    boots = {row.boot for row in contents.rows}
    newer = {
        row.topic for row in present.rows if (row.is_kept or row.retain) and row.boot not in boots
    }
    rows = []
    for row in contents.rows:
        row = row._replace(targets=[target for target in row.targets if target[0] in ids])
        if row.retain and row.topic in newer:
            row = row._replace(retain=False, is_kept=False, targets=row.targets if row.size else [])
        # An upstream broker cannot tell whether its own value is newer, so it keeps that.
        plain = [target for target in row.targets if row.retain and target[0] in brokers]
        if plain and row.size:
            rows.append(row._replace(seq=2 * row.seq, retain=False, is_kept=False, targets=plain))
        others = [target for target in row.targets if target not in plain]
        if others or (row.is_kept and row.size):
            rows.append(row._replace(seq=2 * row.seq + 1, targets=others))
    return [row for row in rows if row.seq > after and not _is_known(row, known)]


def end_of(contents: Contents) -> int:
    """Return the place that follows those of all the messages."""
    return 2 * contents.last + 2


def _is_known(row: Row, known: set[tuple[int, int, bool]]) -> bool:
    return (row.boot, row.number, row.retain) in known


def check_fit(
    board: RemoteBoard,
    about: dict[str, Any],
    present: Contents,
    new: list[Backlog],
    rows: list[Row],
) -> None:
    """about is the answer to store/about, and new are the backlogs that the board lacks."""
    backlogs, limits = present.backlogs + new, about["limits"]
    topics = {row.topic for row in present.rows + rows if row.is_kept and row.size}
    catalog = sum(
        DEFINE_BYTES + len(each.name + each.settings) + sum(len(f[0]) + 14 for f in each.filters)
        for each in new
    )
    longest = max((len(row.topic + row.properties + row.stamp) for row in rows), default=0)
    for what, needed, most in (
        ("bytes of store", _store_bytes(rows) + 5 * catalog, max(0, about["room"])),
        ("retained topics", len(topics), limits["retained"]),
        ("sessions", sum(each.kind == SESSION for each in backlogs), limits["sessions"]),
        ("queues", sum(each.kind == QUEUE for each in backlogs), limits["queues"]),
        ("subscriptions", sum(len(each.filters) for each in new), limits["subscriptions"]),
        ("bytes for a topic and its properties", longest, 3 * board.about["piece"] - _HEAD_BYTES),
    ):
        if needed > most:
            text = f"the backup needs {needed:,} {what}, and {board.name} has room for {most:,}"
            raise CommandError(f"{text}; nothing has been changed", Exit.FULL)


def _store_bytes(rows: list[Row]) -> int:
    """Estimate it, a little high. Only the first of its sort in a segment is written in full."""
    total, seen = 0, set[object]()
    for row in rows:
        size = MESSAGE_BYTES + _SHIFT_BYTES + 3 * len(row.targets) + len(row.topic + row.properties)
        tail = row.size + len(row.stamp) + 5
        sort = total // _SEGMENT_BYTES, row.boot, row.topic, row.properties, row.qos, *row.targets
        if sort in seen and size + tail <= FULL_BYTES_MAX:
            size, tail = REPEAT_BYTES, tail - 5 * (row.expiry < 0 and not row.stamp)
        seen.add(sort)
        total += size + tail + row.size // 256 * CHUNK_OVERHEAD
    return total * 4096 // _SEGMENT_BYTES


def settings_for(board: RemoteBoard, archive: Archive, present: NodeSettings) -> NodeSettings:
    """Return the archive's settings, but with the store, pins and secrets that this board has."""
    settings: dict[str, Any] = {**archive.settings(), "store": present["store"]}
    model = None if board.is_simulated else identify(board.about["machine"])
    if (archive.machine, settings.get("board")) != (board.about["machine"], present.get("board")):
        settings.pop("board", None)
        settings |= {key: value for key, value in present.items() if key in ("board", "limits")}
        _take_pins(settings.get("uplink", {}).get("via", []), present.get("uplink", {}).get("via"))
        _take_pins(settings.get("downlinks", []), present.get("downlinks"))
    if board.about["keyed"]:
        _take_secrets(settings, present)
    fitted = for_board(settings, model) if model else normalise(settings)
    keep_old_keys(present, fitted)
    return fitted


def _take_secrets(settings: dict[str, Any], present: NodeSettings) -> None:
    """Keep the key and the Wi-Fi password that work now, as the backup's may have been replaced."""
    wifi, own_wifi = settings.get("wifi", {}), present.get("wifi", {})
    if "password" in own_wifi and wifi.get("ssid") == own_wifi.get("ssid"):
        wifi["password"] = own_wifi["password"]
    if settings["name"] == present["name"]:  # A key belongs to a name.
        for carrier in settings.get("uplink", {}).get("via", ()):
            for own in present["uplink"]["via"]:
                if "key" in own and carrier | {"key": own["key"]} == own:
                    carrier["key"] = own["key"]


def _take_pins(carriers: list[dict[str, Any]], present: list[dict[str, Any]] | None) -> None:
    """Another model has other pins: those that it was flashed with, or else its usual ones."""
    spare = list(present or ())
    for place, carrier in enumerate(carriers):
        if carrier["type"] in _PINS:
            own = next((each for each in spare if each["type"] == carrier["type"]), None)
            spare = [each for each in spare if each is not own]
            carriers[place] = own or {k: carrier[k] for k in ("type", "baud") if k in carrier}
