"""Opens a store's folder and picks its medium. Start-up only.

Opening changes no existing segment, so a store that the log goes on to refuse
is left as it was.
"""

import gc
import os
import sys

from midge.compat import ON_MICROPYTHON, TYPE_CHECKING, Any, Callable, Iterator, const
from midge.errors import StoreError
from midge.store.folder import free_bytes, remove_draft, sync_folder

if TYPE_CHECKING:
    from typing import BinaryIO

    from midge.store.medium import Flash, Medium

_SEGMENT_BYTES_MIN = const(4096)
_SEGMENT_BYTES_MAX = const(262144)
_SEGMENTS_USUAL = const(128)
_SEGMENTS_MAX = const(32768)
_DEFAULT_BYTES_MICROPYTHON = const(8 << 20)
_DEFAULT_MEBIBYTES_CPYTHON = const(1024)
# Creating one costs an erase and some 3,000 small reads, so this many take about two minutes.
_DEFAULT_BLOCKS_MAX = const(640)
_HEAP_FOR_A_BLOCK = const(160)  # A segment takes 10 bytes, and all of them may take a sixteenth.
_SPARE_BLOCKS = const(8)  # littlefs needs free blocks for the folder's own metadata.
_FILES_A_PAIR = const(28)  # littlefs lists so many segment files in a pair of blocks.
_BARE_BLOCKS = const(7)  # Its own root, the settings and the store's empty folder count as these.
_COPY_BLOCKS_MAX = const(32)
_TIGHT_BLOCKS = const(384)  # A sixteenth of the flash beyond this is left for the user's files.
_GROWTH_MIN = const(6)  # Less than this may only be an error in the estimate of the folder.
_SEGMENTS_LEAST = const(16)
_BLOCK_COUNT = const(4)  # This asks a block device for its size.
_FOLDER_MODE = const(0x4000)
_LOCK_AT_ONCE = const(2 | 4)  # LOCK_EX | LOCK_NB, on Linux and macOS alike.


def open_medium(
    path: str, size: int | None, progress: Callable[[], None], heap_bytes: int = 0
) -> "Medium":
    """Open the folder, creating it if need be. progress() is called often, for a watchdog.

    With no size, a store on a board's flash is kept to what a heap of heap_bytes can index.
    """
    try:
        folder = _make_folder(path)
        flash = _board_flash()
        medium = _open_in_place(flash, folder, size, progress, heap_bytes) if flash else None
        return medium or _open_files(folder, size)
    except OSError as error:
        raise StoreError("cannot open the store %s: %s" % (path, error)) from None


def survey(folder: str) -> tuple[int, int, list[int]]:
    """Return the folder's segment size (0 if it has none yet), extent and absent segments."""
    votes: dict[int, int] = {}
    extent = 0
    for index, size in _segment_files(folder):
        if size > _SEGMENT_BYTES_MAX or index >= _SEGMENTS_MAX:
            raise StoreError("%s holds segments that this version of Midge cannot read" % folder)
        extent = max(extent, index + 1)
        if size >= _SEGMENT_BYTES_MIN and size & (size - 1) == 0:
            votes[size] = votes.get(size, 0) + 1
    # By majority, so that one truncated file does not disown the others.
    files, segment_bytes = max((files, size) for size, files in votes.items()) if votes else (0, 0)
    if files == extent:
        return segment_bytes, extent, []
    whole = bytearray(extent)
    for index, size in _segment_files(folder):
        whole[index] = 0 < size == segment_bytes
    return segment_bytes, extent, [index for index in range(extent) if not whole[index]]


def _segment_files(folder: str) -> Iterator[tuple[int, int]]:
    # On littlefs each stat() searches the folder again, but ilistdir() gives sizes as it goes.
    listing: Any = getattr(os, "ilistdir", lambda path: zip(os.listdir(path)))
    for entry in listing(folder):
        name = entry[0]
        if len(name) == 9 and name[5:].lower() == ".seg" and name[:5].isdigit():
            yield int(name[:5]), entry[3] if len(entry) > 3 else os.stat(folder + "/" + name)[6]


def _open_files(folder: str, size: int | None) -> "Medium":
    from midge.store.files import FileMedium

    lock = _lock(folder)
    try:
        segment_bytes, extent, absent = survey(folder)
        if ON_MICROPYTHON:
            room = free_bytes(folder) + extent * segment_bytes
            default = min(_DEFAULT_BYTES_MICROPYTHON, max(room * 3 // 4, noted_size(folder)))
        else:
            default = _DEFAULT_MEBIBYTES_CPYTHON << 20
        segment_bytes = segment_bytes or _segment_bytes_for(size or default)
        if size is None:
            # The log keeps a few bytes of heap for each segment.
            most = _SEGMENTS_USUAL * (2 if ON_MICROPYTHON else 32)
            # Files are made as they are needed, so a full disk is no reason to refuse a store.
            count = max(extent, _SEGMENTS_LEAST, min(default // segment_bytes, most))
        else:
            count = size // segment_bytes
        if count > _SEGMENTS_MAX:
            raise StoreError(
                "the store %s has segments of %d bytes, so its size can be at most %d"
                % (folder, segment_bytes, segment_bytes * _SEGMENTS_MAX)
            )
        _note_size(folder, count * segment_bytes)
        return FileMedium(folder, segment_bytes, count, extent, absent, lock)
    except BaseException:
        if lock:
            lock.close()
        raise


def _open_in_place(
    flash: "Flash", folder: str, size: int | None, progress: Callable[[], None], heap_bytes: int
) -> "Medium | None":
    from midge.store.blockmap import BlockMapper
    from midge.store.inplace import InPlaceMedium

    remove_draft(folder)
    mapper = BlockMapper(flash, folder, progress)
    if not mapper.holds_folder():
        return None
    progress()
    block_bytes, whole = InPlaceMedium.segment_bytes, mapper.count_files()
    segment_bytes, extent, absent = (block_bytes, whole, []) if whole else survey(folder)
    if segment_bytes > block_bytes:
        raise StoreError(
            "the store %s has segments of %d bytes, which would wear this flash out; "
            "drain it on a computer and delete it here" % (folder, segment_bytes)
        )
    room = mapper.free_blocks + extent - len(absent)
    if size is None:
        count = default_blocks(flash.ioctl(_BLOCK_COUNT, 0) or 0, room, extent, heap_bytes)
    else:
        count = size // block_bytes
    # Less is asked of a store that was accepted once, whose folder has grown since.
    most = max(extent, room - (_SPARE_BLOCKS // 2 if extent else _SPARE_BLOCKS))
    if count > most:
        raise StoreError(
            "the flash has room for a store of %d bytes, not %d; lower the size or delete files"
            % (most * block_bytes, count * block_bytes)
        )
    # What lasts should not land amid the garbage, where it would cut up the room for the log.
    gc.collect()
    blocks = mapper.map(extent, absent)
    gc.collect()
    return InPlaceMedium(flash, blocks, count, mapper.resize)


def default_blocks(total: int, room: int, extent: int, heap_bytes: int) -> int:
    """Return how many of a flash's blocks the store takes, unless it is given a size.

    The room is what is free, and what the store's segments have already. What stays free is
    enough to put new settings and a new application beside the old ones.
    """
    room += _listing_blocks(extent)
    others = min(total - room - _BARE_BLOCKS, _COPY_BLOCKS_MAX)
    room -= max(_SPARE_BLOCKS, others) + max(0, total - _TIGHT_BLOCKS) // 16
    count = min(room, heap_bytes // _HEAP_FOR_A_BLOCK or room, _DEFAULT_BLOCKS_MAX)
    while count + _listing_blocks(count) > room:
        count -= 1
    return count if count >= extent + _GROWTH_MIN else extent


def _listing_blocks(files: int) -> int:
    """Return what a folder takes beyond its first pair of blocks."""
    return 2 * max(0, files // _FILES_A_PAIR - 1)


def _board_flash() -> "Flash | None":
    """Return the device that stock firmware mounts at /, if it can be programmed in place."""
    if not ON_MICROPYTHON:
        return None
    flash: Flash
    try:
        from rp2 import Flash as PicoFlash

        flash = PicoFlash()
        return flash
    except ImportError:
        pass
    try:
        from esp32 import Partition
    except ImportError:
        return None
    for flash in Partition.find(Partition.TYPE_DATA, label="vfs"):
        encrypted = flash.info()[5]  # type: ignore[attr-defined]
        if not encrypted:  # An encrypted page cannot be programmed twice.
            return flash
    return None


def _segment_bytes_for(size: int) -> int:
    segment_bytes = _SEGMENT_BYTES_MIN
    while segment_bytes < _SEGMENT_BYTES_MAX and size // segment_bytes >= 2 * _SEGMENTS_USUAL:
        segment_bytes *= 2
    return segment_bytes


def _note_size(folder: str, size: int) -> None:
    """Files are made as they are needed, so a reader of the folder could not tell its size."""
    if noted_size(folder) != size:
        try:
            with open(folder + "/size", "w") as file:
                file.write("%d\n" % size)
        except OSError:
            pass  # The disk is full, and the broker can do without.


def noted_size(folder: str) -> int:
    """Return the size that the last broker gave a store in files, or 0."""
    try:
        with open(folder + "/size") as file:
            return int(file.read(16))
    except (OSError, ValueError):
        return 0


def _make_folder(path: str) -> str:
    """Return the folder's absolute path, which a later chdir() cannot disturb."""
    if not ON_MICROPYTHON:
        folder = os.path.abspath(path)
        if not os.path.exists(folder):
            os.makedirs(folder, 0o700, exist_ok=True)
            sync_folder(os.path.dirname(folder))
    else:
        folder = ""
        for name in (path if path.startswith("/") else os.getcwd() + "/" + path).split("/"):
            if name:
                parent, folder = folder or "/", folder + "/" + name
                try:
                    os.stat(folder)
                except OSError:
                    os.mkdir(folder)
                    sync_folder(parent)
    if not os.stat(folder or "/")[0] & _FOLDER_MODE:
        raise StoreError("the store %s is not a folder" % path)
    return folder or "/"


def _lock(folder: str) -> "BinaryIO | None":
    """Hold the folder until the file is closed or the process ends, however it ends."""
    if sys.platform not in ("linux", "darwin", "win32") and ON_MICROPYTHON:
        return None  # A board runs one program.
    file = open(folder + "/lock", "ab")
    if not hasattr(file, "fileno"):  # A filesystem inside this process.
        file.close()
        return None
    if not try_lock(file.fileno()):
        file.close()
        raise StoreError("the store %s is already in use by another broker" % folder)
    return file


def try_lock(descriptor: int) -> bool:
    if ON_MICROPYTHON:
        import ffi

        locked = ffi.open(None).func("i", "flock", "ii")(descriptor, _LOCK_AT_ONCE) == 0
    else:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(descriptor, _LOCK_AT_ONCE)
            locked = True
        except (BlockingIOError, PermissionError):
            locked = False
    return bool(locked)
