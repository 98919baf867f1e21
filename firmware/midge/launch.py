"""Runs a broker from the files that `midge flash` writes: its settings and an application."""

import gc
import io
import os
import sys

from midge.board import heap
from midge.compat import TYPE_CHECKING, Any, Callable, const
from midge.sizing import share_out

if TYPE_CHECKING:
    from midge import Broker
    from midge.board import Guard
    from midge.board.log import Log
    from midge.core.commands import Request
    from midge.core.node import Node

_SETTINGS = const("/midge.json")
_APPLICATION = const("/lib/midge_app")
_PLAN = const("/midge-change.plan")  # board/change.py explains these two.
_TRIED = const("/midge-change.tried")
_GARBAGE_BYTES = const(256 << 10)  # With more than this, fewer collections save no more time.

_gc: Any = gc  # CPython's has no threshold().


class Board:
    """The hardware under the broker. The simulator has a subclass."""

    root = ""  # Every path on the board starts with this.
    log: "Log | None" = None

    def reset(self) -> None:
        import machine

        machine.reset()

    def watchdog(self, seconds: int) -> "Guard":
        from midge.board.watchdog import Watchdog

        return Watchdog(seconds)


def _pace_collections(node: "Node") -> None:
    """Collect more often as the tables fill.

    Lasting objects are strewn as far as the garbage reaches. So it may reach only over the room
    that the tables have yet to take. The rest of the heap stays in one piece, which packets need.
    """
    garbage = min(node.memory.spare(), _GARBAGE_BYTES)
    _gc.threshold(max(garbage, 3 * node.limits.buffer_bytes))


def boot() -> None:
    """Serve until Ctrl-C. A crash is recorded, and the board restarts."""
    board = Board()
    try:
        swap_files(board)
        if not _exists(_SETTINGS):
            print("midge: stopped, as there is no midge.json; run `midge flash`")
            return
        broker = open_broker(load_settings())
        try:  # This repeats serve(), because a Pico's stack cannot spare another frame.
            _hand_over(broker, board)
            broker.run()
        finally:
            broker.close()
        if _exists(_TRIED):  # A new application has closed the broker, so nobody could reach it.
            board.reset()
    except KeyboardInterrupt:
        pass
    except Exception as error:
        try:
            from midge.board import crash

            crash.report(error)
        except Exception:
            pass  # With no heap or no flash left, a restart is all the more needed.
        board.reset()


def swap_files(board: Board) -> None:
    """Put a deployed change in place, or roll back one that was not kept."""
    # After a power cut amid a rename, littlefs hides the file whose name comes next, until some
    # write has made it finish the rename. Trying to remove a file that is not there is enough.
    try:
        os.remove(board.root + "/midge-none")
    except OSError:
        pass
    if _exists(board.root + _PLAN) or _exists(board.root + _TRIED):
        from midge.board import change

        change.at_start(board.root)


def load_settings(root: str = "") -> dict[str, Any]:
    import json

    with open(root + _SETTINGS) as file:
        settings: dict[str, Any] = json.load(file)
    return settings


def open_broker(settings: dict[str, Any]) -> "Broker":
    if "wifi" in settings:
        import network

        network.WLAN()  # An ESP32's radio takes its memory from what our heap would grow into.
    _gc.threshold(8192)  # Frequent collections pack the lasting objects at one end of the heap.
    from midge import Broker  # It is loaded only now, after the radio.

    broker = Broker(settings)
    broker.node.agenda.run_actions()  # The application may publish before the first turn.
    gc.collect()

    def pace(*_: object) -> None:
        _pace_collections(broker.node)

    pace()
    broker.node.hooks.chores.append(pace)
    broker.server.on_presence.append(pace)  # After a power cut, all clients return in a second.
    return broker


def serve(broker: "Broker", board: Board | None = None) -> None:
    """Hand the broker to the board's application, if there is one, and run it."""
    try:
        _hand_over(broker, board or Board())
        broker.run()
    finally:
        broker.close()


def _hand_over(broker: "Broker", board: Board) -> None:
    def answer(request: "Request") -> object:
        from midge.board import remote

        return remote.answer(request, broker.node, board)

    broker.node.hooks.commands["board"] = answer
    broker.node.agenda.later(_announce, broker, board.root)  # The application may run the loop.
    broker.on_error = _with_traceback(broker.on_error)
    if _exists(board.root + _TRIED):
        from midge.board.trial import Trial

        Trial(broker, board)
    if _exists(board.root + _APPLICATION + "/midge_app.mpy"):
        sys.path.insert(0, board.root + _APPLICATION)
        broker.node.agenda.later(_fit_around_application, broker, heap.free())
        from midge.board.log import Log  # Its heap counts as the application's.

        board.log = Log(broker.node)
        __import__("midge_app").setup(broker)


def _fit_around_application(broker: "Broker", free_before: int) -> None:
    """Lower the limits, if the application has taken most of what was set aside for it."""
    gc.collect()
    limits = broker.node.limits
    excess = heap.as_on_a_board(free_before - heap.free()) - limits.application_bytes * 3 // 4
    if excess > 0:
        sockets = limits.clients * bool(broker.listeners)
        share_out(broker.server, sockets, broker.node.memory.room - excess)


def _announce(broker: "Broker", root: str) -> None:
    if not broker.is_open:  # The application failed, and this is the turn that closes.
        return
    if _exists(root + "/midge-crash.new"):
        from midge.board import crash

        text = "restarted after a crash: %r" % crash.take_last_line(root)
        broker.node.monitor.event("board/crashed", text, True)
    ports = "".join(" on %(host)s:%(port)d" % each.settings for each in broker.listeners)
    kibibytes, erases = broker.node.store.size >> 10, broker.node.store.mean_erases()
    wear = "" if erases is None else " (%d erases a block)" % erases
    print("midge: ready%s, with a store of %d KiB%s" % (ports, kibibytes, wear))


def _with_traceback(report: Callable[[Exception], object]) -> Callable[[Exception], object]:
    def on_error(error: Exception) -> None:
        try:
            traceback = io.StringIO()  # The log overhears only print().
            sys.print_exception(error, traceback)  # type: ignore[attr-defined]
            print(traceback.getvalue(), end="")
        except MemoryError:
            sys.print_exception(error)  # type: ignore[attr-defined]
        report(error)

    return on_error


def _exists(path: str) -> bool:
    try:
        open(path).close()
    except OSError:
        return False
    return True
