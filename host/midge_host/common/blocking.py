"""Runs a call that may hang, such as a name look-up or opening a port, beside the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future


async def in_thread[T](call: Callable[[], T]) -> T:
    """Like asyncio.to_thread, but on a thread of its own, which does not hold up Ctrl-C."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
