"""The midge_board fixture. pytest loads this in every run, so it imports nothing until used."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from midge_host.sim.board import SimulatedBoard

_BOARDS = pytest.StashKey[list["SimulatedBoard"]]()


@pytest.fixture
def midge_board(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., "SimulatedBoard"]]:  # noqa: UP037 - A user's pytest may evaluate it.
    """midge_board(app, board="pico-w") starts a simulated board, which ends with the test.

    settings is a midge.toml or a dict, and cable=True adds a host. Other keywords are flags of
    `midge sim`.
    """
    from midge_host.sim.board import SimulatedBoard

    boards = request.node.stash[_BOARDS] = []
    with ExitStack() as stack:

        def start(
            app: str | Path | None = None,
            settings: str | Path | dict[str, Any] | None = None,
            **options: object,
        ) -> SimulatedBoard:
            board = SimulatedBoard(tmp_path_factory.mktemp("board"), settings, app=app, **options)
            stack.callback(board.close)
            board.start()
            boards.append(board)
            return board

        yield start


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """Fail the test itself, not its teardown, if an application raised."""
    try:
        return (yield)
    finally:
        for board in item.stash.get(_BOARDS, []):
            board.wait_until_idle()
            item.add_report_section("call", "board", board.output)
            if board.failure:
                pytest.fail(board.failure, pytrace=False)
