"""What stands for the hardware: a folder for the flash, and this computer's ports for the pins."""

import os

from midge.compat import TYPE_CHECKING, Any
from midge.launch import Board

if TYPE_CHECKING:
    from midge.board import Guard


def complete(settings: dict[str, Any], orders: dict[str, Any]) -> bool:
    """Add what the flags of `midge sim` say, which no deploy changes. Tell whether it has a clock.

    This computer's clock stands in for NTP, and dates a broker that imitates no board.
    """
    settings["store"].update(orders["store"])
    if orders["port"]:
        settings["listeners"][0]["port"] = orders["port"]
    if orders["carrier"]:
        settings.setdefault("uplink", {"via": []})["via"].insert(0, orders["carrier"])
    if orders["admin"] and not settings.get("users"):
        settings["users"] = [orders["admin"]]
        for listener in settings["listeners"]:
            listener["anonymous"] = True
    return bool(orders["has_ntp"]) or not ("board" in settings or "uplink" in settings)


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

    def reset_if_on_trial(self) -> None:
        if "midge-change.tried" in os.listdir(self.root):
            self.reset()

    def on_crash(self, error: Exception) -> None:
        """A board would restart. The simulator does so only to roll a change back."""
        from midge.board import crash

        try:
            crash.record(crash.describe(error), self.root)
        except OSError:
            pass  # The error itself matters more.
        self.reset_if_on_trial()
