"""How long each persistent session has been away, added up over restarts, and which gives way.

Only the node's own running time counts: it needs no clock, and nobody could connect while it was
off. One backlog without messages has a mark for each absent session, with its id and its time.
"""

from midge.compat import Callable, const
from midge.core.kinds import declare
from midge.core.node import Node
from midge.errors import StoreError
from midge.mqtt.session import Session
from midge.mqtt.wills import new_record

WEEK_SECONDS = const(7 * 24 * 3600)
_KIND = declare(b"A", "absences", has_destinations=False)
_STEP_SECONDS = const(600)
_STEP_BITS = const(14)  # With an id of 16 bits, a mark needs no heap on a board.
_STEPS_MAX = const((1 << _STEP_BITS) - 1)
_HOUR_STEPS = const(6)
_UNSTEADY_STEPS = const(36)  # A node that has run for longer writes only once an hour.
_FOREVER = 0xFFFFFFFF


class Absences:
    _step = 0  # The marks were last considered in this step of uptime.

    def __init__(self, node: Node, sessions: dict[bytes, Session]) -> None:
        self._node = node
        self._sessions = sessions
        self._record = (node.backlogs(_KIND) + [None])[0]
        steps = {mark >> _STEP_BITS: mark & _STEPS_MAX for mark in self._marks()}
        for session in sessions.values():
            session.left_at -= steps.get(session.id, 0) * _STEP_SECONDS

    def check_times(self) -> None:
        step = self._node.clock.uptime // _STEP_SECONDS
        if step != self._step and (step < _UNSTEADY_STEPS or not step % _HOUR_STEPS):
            marks = self._current_marks()
            week = WEEK_SECONDS // _STEP_SECONDS
            # Beyond a week only the order matters, so once a day will do.
            is_growing = any(mark & _STEPS_MAX <= week + _HOUR_STEPS for mark in marks)
            if is_growing or len(marks) != len(self._marks()) or (marks and not step % 144):
                try:
                    self._record = self._record or new_record(self._node.router, _KIND)
                    self._record.set_marks(marks)
                except StoreError:
                    pass  # The absences go on counting in RAM until the next write.
        self._step = step

    def forget(self, session: Session, is_removed: bool) -> None:
        """Take note that an absence has ended."""
        marks = self._marks()
        for mark in marks:
            # A short absence can wait for the next write, so that a sleeping sensor causes none.
            is_short = mark & _STEPS_MAX < _HOUR_STEPS and session.expiry == _FOREVER
            if mark >> _STEP_BITS == session.id and (is_removed or not is_short):
                assert self._record
                self._record.set_marks([other for other in marks if other != mark])

    def choose(self, frees_room: Callable[[Session], object]) -> Session | None:
        """Return the session that should give way first, of those that would be any help."""
        uptime, chosen, longest = self._node.clock.uptime, None, -2
        # A start with more heap would have room for them all, and must still find them.
        is_cramped = bool(self._node.store.catalog.unloaded)
        for session in self._sessions.values():
            away, backlog = uptime - session.left_at, session.backlog
            may_go = away >= WEEK_SECONDS or not (backlog.count or backlog.marks or is_cramped)
            if may_go and not session.online and frees_room(session):
                if away < _STEP_SECONDS and not session.receive_max:
                    away = -1  # The client was here until the restart, and is likely to return.
                if away > longest:
                    chosen, longest = session, away
        return chosen

    def _marks(self) -> list[int]:
        return [] if self._record is None else list(self._record.marks)

    def _current_marks(self) -> list[int]:
        """Return a mark for each absence, or for as many of the longest as fit in a record."""
        node, marks = self._node, []
        for session in self._sessions.values():
            steps = min((node.clock.uptime - session.left_at) // _STEP_SECONDS, _STEPS_MAX)
            if steps and not session.online:
                marks.append(session.id << _STEP_BITS | steps)
        marks.sort(key=lambda mark: -(mark & _STEPS_MAX))
        return marks[: node.store.record_bytes() // 8]
