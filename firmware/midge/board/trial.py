"""Keeps a change once the board has shown that it can still be reached, or else restarts it."""

from midge.board import change
from midge.compat import TYPE_CHECKING, const
from midge.core.node import Node

if TYPE_CHECKING:
    from midge.board import Hardware, Running

_PROOF_SECONDS = const(5)  # An application that hangs in its first callbacks is caught too.


def is_linked(node: Node) -> bool:
    return any(each.leads_up and each.online for each in node.router.neighbours)


def restart(node: Node, hardware: "Hardware") -> None:
    """Commit, say goodbye to the clients, and reset."""
    node.hooks.on_close.insert(0, hardware.reset)
    node.application.close_broker()


class Trial:
    def __init__(self, broker: "Running", hardware: "Hardware") -> None:
        self._broker, self._hardware = broker, hardware
        node, plan = broker.node, change.plan(hardware.root)
        self._patience = self._seconds_left = plan["seconds"]
        self._proof_left = _PROOF_SECONDS
        # A change that removes the link is reached as a board without one is: by a client.
        self._needs_link = plan["linked"] and any(each.leads_up for each in node.router.neighbours)
        # The broker's own watchdog may be off, and does not watch the application's setup().
        self._guard = hardware.watchdog(self._patience)
        self._guard.arm()
        node.hooks.on_close.append(self._guard.release)
        self._has_had_client = False
        broker.server.on_presence.append(self._on_client)
        self._chore = self._each_second
        node.hooks.chores.append(self._chore)

    def _on_client(self, session: object, reason: int) -> None:
        self._has_had_client = True

    def _each_second(self) -> None:
        self._guard.feed()
        self._seconds_left -= 1
        if not self._is_reached():
            self._proof_left = _PROOF_SECONDS
        elif self._proof_left:
            self._proof_left -= 1
        else:
            return self._keep()
        if self._seconds_left <= 0 and self._proof_left == _PROOF_SECONDS:
            what = "the board did not regain its link" if self._needs_link else "no client came"
            change.fail(self._hardware.root, "%s within %d s" % (what, self._patience))
            restart(self._broker.node, self._hardware)

    def _is_reached(self) -> bool:
        node = self._broker.node
        # A refused login counts, as the change may have been to that very password.
        has_client = self._has_had_client or "refused/login" in node.monitor.counters
        return is_linked(node) or (has_client and not self._needs_link)

    def _keep(self) -> None:
        node, watchdog = self._broker.node, self._broker.watchdog
        if change.is_on_trial(self._hardware.root):  # A MemoryError has this run again.
            change.keep(self._hardware.root)
        self._guard.release()
        if watchdog and watchdog.is_armed():  # The two have shared the hardware.
            watchdog.release()
            watchdog.arm()
        node.hooks.stop_chore(self._chore)
        node.monitor.event("deploy/kept", "the change is kept")
