"""Reads a littlefs 2 directory straight from the flash. Start-up only.

littlefs searches the directory again for each file that is opened, which takes seconds for a
store's hundreds. This reads it once. A directory is a chain of pairs of blocks. The newer
block of a pair is a log of tagged entries, in commits that each end with a checksum.
"""

from binascii import crc32
from struct import unpack_from

from midge.compat import TYPE_CHECKING, Iterator, const

if TYPE_CHECKING:
    from midge.store.medium import Flash

_BLOCK_BYTES = const(4096)
_PAIRS_MAX = const(2048)  # A longer chain is a loop.

# The types of a tag.
_FILE_NAME = const(0x001)
_FOLDER_NAME = const(0x002)
_FOLDER = const(0x200)  # Its data is the folder's first pair.
_FILE = const(0x202)  # Its data is the file's last block and its size.
_CREATE = const(0x401)
_DELETE = const(0x4FF)
_CHECKSUM = const(0x500)  # The types from here to 0x57F end a commit.
_SOFT_TAIL = const(0x600)
_HARD_TAIL = const(0x601)  # Its data is the next pair of the same directory.


def one_block_files(flash: "Flash", folder: str) -> Iterator[tuple[bytes, int]]:
    """Yield the name and the block of each file in the folder that fills exactly one block."""
    try:
        buffer = memoryview(bytearray(_BLOCK_BYTES))
    except MemoryError:
        return  # littlefs then finds each file, slowly but in less heap.
    pair = 0, 1
    for level in folder.encode().split(b"/"):
        if level:
            found = [data for name, data in _entries(flash, pair, _FOLDER, buffer) if name == level]
            if not found:
                return
            pair = found[0]
    for name, (block, size) in _entries(flash, pair, _FILE, buffer):
        if size == _BLOCK_BYTES:
            yield name, block


def _entries(
    flash: "Flash", pair: tuple[int, int], kind: int, buffer: memoryview
) -> Iterator[tuple[bytes, tuple[int, int]]]:
    """Yield the name and the two words of data of each entry of one kind."""
    for _ in range(_PAIRS_MAX):
        revisions = []
        for block in pair:
            flash.readblocks(block, buffer[:4], 0)
            revisions.append(unpack_from("<I", buffer)[0])
        newer = int(0 < (revisions[1] - revisions[0]) & 0xFFFFFFFF < 0x80000000)
        for block in pair[newer], pair[1 - newer]:  # A cut may have left the newer with no commit.
            flash.readblocks(block, buffer, 0)
            names, places, tail = _replay(buffer, _BLOCK_BYTES)
            if names is not None:
                break
        for entry, name in enumerate(names or ()):
            if name and places[entry] >> 12 == kind:
                words = unpack_from("<II", buffer, places[entry] & 0xFFF)
                yield bytes(buffer[name & 0xFFF : (name & 0xFFF) + (name >> 12)]), words
        if not tail:
            return
        pair = unpack_from("<II", buffer, tail)


def _replay(block: memoryview, end: int) -> tuple[list[int] | None, list[int], int]:
    """Apply a block's whole commits, if it has any, and return what they come to.

    That is each entry's length of name << 12 | its offset, each one's type << 12 | the offset
    of its data, and the offset of the hard tail or 0.
    """
    names: list[int] = []
    places: list[int] = []
    high = low = 0xFFFF  # A tag is stored XORed with the one before. Halves need no big integers.
    at, start, tail = 4, 0, 0
    is_committed = True
    while at + 4 <= end:
        high ^= block[at] << 8 | block[at + 1]
        low ^= block[at + 2] << 8 | block[at + 3]
        kind, entry, size = high >> 4, (high & 15) << 6 | low >> 10, low & 0x3FF
        at += 4
        size = 0 if size == 0x3FF else size
        if kind > 0x7FF or at + size > end:
            break
        is_committed = False
        if kind <= _FILE:
            while len(names) <= entry:
                names.append(0)
                places.append(0)
            if kind >= _FOLDER:
                places[entry] = kind << 12 | at if size == 8 else 0
            else:
                names[entry] = size << 12 | at if kind in (_FILE_NAME, _FOLDER_NAME) else 0
        elif kind == _CREATE:
            names.insert(entry, 0)
            places.insert(entry, 0)
        elif kind == _DELETE and entry < len(names):
            del names[entry], places[entry]
        elif kind & 0x780 == _CHECKSUM:
            if size < 4 or crc32(block[start : at + 4]) != 0xFFFFFFFF:
                break
            high ^= (kind & 1) << 15
            start, is_committed = at + size, True
        elif kind in (_SOFT_TAIL, _HARD_TAIL):
            tail = at * (kind == _HARD_TAIL)
        at += size
    if not start:
        return None, places, 0
    return (names, places, tail) if is_committed else _replay(block, start)
