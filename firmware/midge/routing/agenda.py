"""What is left to do in this turn of the loop.

Nothing that routing triggers may run inside it, so such work waits here:
actions until before the commit, and writing to peers until after it.
"""

from midge.compat import TYPE_CHECKING, const

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

CROWDED = const(8)  # actions waiting, at which a connection runs them before it reads on
_ROUNDS_MAX = const(4)  # of actions that beget actions; the rest wait for the next turn


class Worker:
    """Something that has output to produce once the turn's changes are committed."""

    awake = False
    next_worker: "Worker | None" = None  # a chain, because a list would allocate

    def work(self) -> bool:
        """Do one turn's share. Return True to be called again next turn."""
        return False


class Agenda:
    def __init__(self) -> None:
        self.actions: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self.workers: Worker | None = None

    def later(self, action: "Callable[..., object]", *arguments: "Any") -> None:
        self.actions.append((action, arguments))

    def wake(self, worker: Worker) -> None:
        if not worker.awake:
            worker.awake = True
            worker.next_worker = self.workers
            self.workers = worker

    def run_actions(self) -> None:
        for _ in range(_ROUNDS_MAX):
            if not self.actions:
                break
            actions, self.actions = self.actions, []
            try:
                while actions:
                    action, arguments = actions.pop(0)
                    action(*arguments)
            finally:  # a connection survives a MemoryError, so the other actions must too
                self.actions[:0] = actions

    def run_workers(self) -> None:
        worker, self.workers = self.workers, None
        while worker is not None:
            following, worker.next_worker = worker.next_worker, None
            more = worker.work()  # still awake, so that its own output does not queue it again
            worker.awake = False
            if more:
                self.wake(worker)
            worker = following
