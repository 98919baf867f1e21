"""What stands for the hardware: a folder for the flash, and this computer's ports for the pins."""

import os
import sys
import time

from midge.compat import TYPE_CHECKING, Any
from midge.launch import Board, load_settings, open_broker, serve, swap_files

if TYPE_CHECKING:
    from midge import Broker
    from midge.board import Guard


def complete(settings: dict[str, Any], orders: dict[str, Any]) -> bool:
    """Add what the flags of `midge sim` say, which no deploy changes. Tell whether it has a clock.

    This computer's clock stands in for NTP, and dates a broker that imitates no board.
    """
    settings["store"].update(orders["store"])
    if orders["port"]:
        settings["listeners"][0]["port"] = orders["port"]
    if orders["carrier"]:
        uplink = settings.setdefault("uplink", {"export": []} if settings.get("upstreams") else {})
        uplink.setdefault("via", []).insert(0, orders["carrier"])
    for upstream in settings.get("upstreams", ()):
        for key in "ca_file", "cert_file", "key_file":
            if key in upstream:
                upstream[key] = orders["root"] + upstream[key]
    if orders["admin"] and not settings.get("users"):
        settings["users"] = [orders["admin"]]
        for listener in settings["listeners"]:
            listener["anonymous"] = True
    has_ntp = orders["has_ntp"] or settings.get("upstreams")
    return bool(has_ntp) or not ("board" in settings or "uplink" in settings)


def _open(orders: dict[str, Any]) -> "Broker":
    settings = load_settings(orders["root"])
    has_clock = complete(settings, orders)
    broker = open_broker(settings)
    if has_clock:
        broker.set_time(int(time.time()))
    if orders["control"]:
        setattr(time, "neighbours", broker.node.router.neighbours)  # noqa: B010
    return broker


class SimulatedBoard(Board):
    def __init__(self, root: str, orders: Any) -> None:
        self.root, self._orders = root, orders

    def reset(self) -> None:
        from simulator.reset import Reset

        print("midge: restarting")
        Reset(self._orders).now()

    def watchdog(self, seconds: int) -> "Guard":
        from simulator.reset import Watchdog

        return Watchdog(self._orders, seconds)

    def run(self, orders: dict[str, Any], signals: object) -> None:
        """A board restarts after any crash. The simulator does so only to roll a change back."""

        def stop(events: int) -> None:
            broker.node.hooks.on_close.insert(0, sys.exit)  # out of the application's own loop too
            broker.close()

        swap_files(self)
        try:
            broker = _open(orders)
            orders.clear()  # A board would not have them in its heap.
            broker.loop.watch(signals, stop)
            serve(broker, self)
        except Exception as error:
            self._record(error)
            self._reset_if_on_trial()
            raise
        self._reset_if_on_trial()

    def _reset_if_on_trial(self) -> None:
        if "midge-change.tried" in os.listdir(self.root):
            self.reset()

    def _record(self, error: Exception) -> None:
        from midge.board import crash

        try:
            crash.record(crash.describe(error), self.root)
        except OSError:
            pass  # The error itself matters more.
