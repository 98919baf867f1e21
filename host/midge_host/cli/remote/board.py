"""One board's $admin/board commands, over a connection that is made again after a restart."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Self

from midge_host.cli.client.connection import Connection
from midge_host.cli.client.options import Target
from midge_host.common.errors import CommandError, Exit

PATIENCE_SECONDS = 120
_START_SECONDS = 120  # A start may take this long, if it has a store to enlarge.
_POLL_SECONDS = 0.5
_ATTEMPTS = 5
_BLOCK_BYTES = 4096
_SPARE_BLOCKS = 2  # Appending copies a file's last block, and the folder's entries may grow.
_SHORT_OF_RAM = ("too little free RAM", "longer than limits.buffer_bytes")


class Unconfirmed(CommandError):
    """The board runs its new settings, but they no longer let this login ask how that went."""


class RemoteBoard:
    """Paths are the board's own, such as /midge.json."""

    about: dict[str, Any]
    becomes: str | None = None  # The next change gives the board this name.

    def __init__(self, target: Target) -> None:
        self.target = target
        self._stack = ExitStack()
        self._connection: Connection | None = None

    def __enter__(self) -> Self:
        try:
            self.about = self._ask_once("about")
        except BaseException:
            self.disconnect()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.disconnect()

    @property
    def name(self) -> str:
        return str(self.about["name"])

    @property
    def is_simulated(self) -> bool:
        return self.about["platform"] in ("linux", "darwin")

    def disconnect(self) -> None:
        """The next request connects again."""
        self._connection = None
        with suppress(CommandError, OSError):
            self._stack.close()

    def ask(self, command: str, **arguments: object) -> Any:
        """Return a command's result. A bad link or a busy heap is given several tries."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._ask_once(command, **arguments)
            except CommandError as error:
                is_lost = error.exit_code in (Exit.UNREACHABLE, Exit.NOTHING, Exit.FULL)
                if not (is_lost or any(text in error.message for text in _SHORT_OF_RAM)):
                    raise
                if is_lost:
                    self.disconnect()
                time.sleep(2 * _POLL_SECONDS)
        return self._ask_once(command, **arguments)

    def _ask_once(self, command: str, **arguments: object) -> Any:
        if not self._connection:
            self._connection = self._stack.enter_context(self.target.connect())
        try:
            return self._connection.admin(f"board/{command}", **arguments)
        except CommandError as error:
            # A board of the first release lacks the command, or does not take the bridge's word.
            is_vouched_for = self.target.node and not self._connection.mqtt.username
            is_denied = error.exit_code == Exit.DENIED and is_vouched_for
            if is_denied or "has no command" in error.message:
                raise CommandError(
                    f"the Midge on {self._connection.name} is too old for this; "
                    "upgrade it once by cable, with `midge flash`"
                ) from None
            raise

    def files(self, folder: str) -> dict[str, tuple[int, str]]:
        """Return the size and the SHA-256 of each file below a folder."""
        return {path: (size, self.digest(path) or "") for path, size in self.sizes(folder)}

    def sizes(self, folder: str) -> Iterator[tuple[str, int]]:
        after = b""
        while after is not None:
            page = self.ask("list", path=folder, after=after)
            for row in page["rows"]:
                path = f"{folder.rstrip('/')}/{row['name']}"
                yield from self.sizes(path) if row["size"] < 0 else [(path, row["size"])]
            after = page["next"]

    def digest(self, path: str) -> str | None:
        """Return a file's SHA-256, or None if there is no such file."""
        digest: str | None = self.ask("digest", path=path)
        return digest

    def read(self, path: str) -> bytes:
        """Return a file's contents, which are empty if there is no such file."""
        content = b""
        while piece := self.ask("read", path=path, offset=len(content)):
            content += piece
            if len(piece) < self.about["piece"]:
                break
        return content

    def has_raised(self) -> bool:
        """Tell whether the board's log holds a traceback."""
        piece = self.ask("log", start=0)
        text, end = piece["text"], piece["end"]
        while (start := piece["start"] + len(piece["text"])) < end and piece["text"]:
            piece = self.ask("log", start=start)
            text += piece["text"]
        return b"Traceback (most recent call last)" in text

    def restart(self) -> None:
        """Return once the board answers again."""
        self._restart_by("restart", _START_SECONDS)

    def check_room(self, files: Mapping[str, bytes | None]) -> None:
        """Raise unless the flash can hold the new files beside the old."""
        sizes = [len(content) for content in files.values() if content]
        needed = (sum(size // _BLOCK_BYTES + 1 for size in sizes) + _SPARE_BLOCKS) * _BLOCK_BYTES
        if needed > (free := self.ask("begin")):
            raise CommandError(
                f"{self.name} needs {needed >> 10} KiB of free flash for the new files beside the "
                f"old, and has {free >> 10} KiB; deploy a lower store.size by itself first"
            )

    def change(
        self,
        files: Mapping[str, bytes | None],
        on_progress: Callable[[int], object] = int,
        patience: int = PATIENCE_SECONDS,
    ) -> None:
        """Replace files, and remove those given as None. Return once the board has kept that.

        on_progress is told of the bytes of each piece that has arrived.
        """
        self.about = self.ask("about")
        self.check_room(files)
        rows = [(path, None if data is None else _sha256(data)) for path, data in files.items()]
        plan = json.dumps({"files": rows, "seconds": patience, "linked": self.about["linked"]})
        for number, content in enumerate(files.values(), 1):
            if content is not None:
                self._stage(number, content, on_progress)
        self._stage(0, plan.encode(), int)
        # The trial and the rollback each need a start, and the link after that.
        self._restart_by("apply", 2 * (_START_SECONDS + patience), digest=_sha256(plan.encode()))
        if reason := self.about["undone"].strip():
            raise RolledBack(self.name, reason)
        if any(self.digest(path) != digest for path, digest in rows):
            raise CommandError(f"{self.name} has restarted without the change; deploy it again")

    def _stage(self, number: int, content: bytes, on_progress: Callable[[int], object]) -> None:
        offset = 0
        while True:
            piece = content[offset : offset + self.about["piece"]]
            size = self.ask("stage", number=number, offset=offset, data=piece)
            on_progress(size - offset)
            if (offset := size) >= len(content):
                return

    def _restart_by(self, command: str, seconds: float, **arguments: object) -> None:
        boot = self.about["boot"]
        try:
            self._ask_once(command, **arguments)
        except CommandError as error:
            if error.exit_code not in (Exit.UNREACHABLE, Exit.NOTHING):  # Or it has gone already.
                raise
        time.sleep(_POLL_SECONDS)
        self.disconnect()  # Nothing would say that this connection has died with the board.
        try:
            self._await(lambda about: about["boot"] != boot and not about["on_trial"], seconds)
        except CommandError as error:
            if error.exit_code != Exit.DENIED:
                raise
            raise Unconfirmed(f"{self.name} has restarted, and now refuses this login") from None

    def wait_until_back(self, seconds: float = _START_SECONDS) -> None:
        """A board is out of reach for a while after its parent has restarted."""
        self._await(bool, seconds)

    def wait_for_trial(self) -> None:
        """Until an earlier change has been kept or rolled back, the files may yet change."""
        if self.about["on_trial"]:
            self._await(lambda about: not about["on_trial"], _START_SECONDS + PATIENCE_SECONDS)

    def _await(self, is_ready: Callable[[dict[str, Any]], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            try:
                self.about, cause = self._ask_once("about"), "it has not restarted"
                if self.about["on_trial"]:
                    cause = "a change is still on trial"
                if is_ready(self.about):
                    self.becomes = None
                    return
            except CommandError as error:
                if error.exit_code == Exit.DENIED:
                    raise
                cause = error.message
                self.disconnect()
                if self.becomes:  # It has its old name again if it has rolled the change back.
                    other, self.becomes = self.becomes, self.target.node
                    self.target = replace(self.target, node=other)
            if time.monotonic() > deadline:
                text = f"{self.name} is not back after {seconds:g} s: {cause}"
                raise CommandError(text, Exit.UNREACHABLE)
            time.sleep(_POLL_SECONDS)


class RolledBack(CommandError):
    def __init__(self, name: str, reason: str) -> None:
        """The reason is a sentence, or the end of a traceback."""
        self.lines = reason.splitlines()
        super().__init__(f"{name} has rolled the change back: {self.lines[-1]}")


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
