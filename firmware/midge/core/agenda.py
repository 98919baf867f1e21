"""What is left to do in this turn of the loop.

Nothing that routing triggers may run inside it, so such work waits here:
actions until before the commit, and writing to peers until after it.
"""

from midge.compat import Any, Callable, const
from midge.errors import SHORTAGES
from midge.monitor import Monitor

CROWDED = const(8)  # With this many actions waiting, a connection runs them before it reads on.
_ROUNDS_MAX = const(4)  # Actions may add actions this many times in one turn.


class Worker:
    """Something that has output to produce once the turn's changes are committed."""

    awake = False
    next_worker: "Worker | None" = None  # Workers form a chain, because a list would allocate.

    def work(self) -> bool:
        """Do one turn's share. Return True to be called again next turn."""
        return False

    def starve(self) -> bool:
        """Put things right after a MemoryError, with no heap. work() is called again.

        Return True if it has ended a connection, so that its peer knows to start again.
        """
        return False


class Agenda:
    """Once an action or a worker is on it, no MemoryError can lose them."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.actions: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self.workers: Worker | None = None
        self._is_running = False
        self.wait_ms = 0  # The loop may sleep this long before the next turn.
        self.ring: Callable[[], object] | None = None  # This wakes a loop that runs under asyncio.

    def request_turn(self) -> None:
        """Have a turn taken soon, because something was done outside one."""
        self.wait_ms = 0
        if self.ring is not None:
            self.ring()

    def later(self, action: Callable[..., object], *arguments: Any) -> None:
        """Have an action run. It is run again if it raises MemoryError."""
        self.actions.append((action, arguments))

    def wake(self, worker: Worker) -> None:
        if not worker.awake:
            worker.next_worker = self.workers
            worker.awake = True
            self.workers = worker

    def run_actions(self) -> None:
        if self._is_running:
            return
        self._is_running, actions = True, self.actions
        try:
            for _ in range(_ROUNDS_MAX):
                for _ in range(len(actions)):
                    actions[0][0](*actions[0][1])
                    actions.pop(0)
        except SHORTAGES:
            self._monitor.is_heap_short = True
            # The failed action goes last, as it may fail again.
            for place in range(1, len(actions)):
                actions[place - 1], actions[place] = actions[place], actions[place - 1]
        finally:
            self._is_running = False

    def run_workers(self) -> None:
        worker, self.workers = self.workers, None
        while worker is not None:
            following, worker.next_worker = worker.next_worker, None
            more = self._work(worker)  # It stays awake, or its own output would queue it again.
            worker.awake = False
            if more:
                self.wake(worker)
            worker = following

    def _work(self, worker: Worker) -> bool:
        try:
            return worker.work()
        except SHORTAGES:
            self._monitor.is_heap_short = True
            worker.starve()
            return True
