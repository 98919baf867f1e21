"""Reads MicroPython's firmware files. Half of one would leave a board that does not start."""

import hashlib
import struct
from itertools import takewhile
from typing import NamedTuple

from midge_host.boards import Board

_UF2_BLOCK = struct.Struct("<8s12xIII480x")  # magic, block number, number of blocks, family
_UF2_MAGIC = b"UF2\nWQ]\x9e"
_UF2_FAMILIES = {"rp2040": {0xE48BFF56}, "rp2350": {0xE48BFF59, 0xE48BFF5A}}  # Arm and RISC-V

_ESP_HEADER = struct.Struct("<BB10xH9x?")  # magic, segments, chip, whether a SHA-256 follows
_ESP_SEGMENT = struct.Struct("<4xI")  # its length
_ESP_MAGIC = 0xE9
_ESP_CHIPS = {"esp32": 0, "esp32c3": 5, "esp32s3": 9}
_PARTITION = struct.Struct("<2sBxII16s4x")
_PARTITION_MAGIC = b"\xaaP"
_TABLE_ADDRESS = 0x8000
_TABLE_BYTES = 0xC00
_APPLICATION = 0


class _Partition(NamedTuple):
    magic: bytes
    kind: int
    address: int
    size: int
    name: bytes


def is_whole(board: Board, image: bytes) -> bool:
    """Tell whether image is all of a firmware for this board's chip."""
    try:
        return _is_whole_uf2(board, image) if board.port == "rp2" else _is_whole_esp(board, image)
    except struct.error:  # It ends too soon.
        return False


def filesystem_address(board: Board, image: bytes) -> int:
    """Return where an ESP32 that runs image keeps its files."""
    partitions = _partitions(board, image)
    named = (each.address for each in partitions if each.name.rstrip(b"\0") == b"vfs")
    return next(named, max(each.address + each.size for each in partitions))


def _is_whole_uf2(board: Board, image: bytes) -> bool:
    # As the boot ROM does, pass over blocks that are for another family.
    blocks = [
        (number, total)
        for magic, number, total, family in _UF2_BLOCK.iter_unpack(image)
        if magic == _UF2_MAGIC and family in _UF2_FAMILIES[board.chip]
    ]
    return bool(blocks) and len({number for number, _ in blocks}) >= blocks[0][1]


def _is_whole_esp(board: Board, image: bytes) -> bool:
    starts = [each.address for each in _partitions(board, image) if each.kind == _APPLICATION]
    return bool(starts) and all(
        _is_whole_program(board, image[start:])
        for start in (0, min(starts) - board.firmware.offset)  # the bootloader and MicroPython
    )


def _partitions(board: Board, image: bytes) -> list[_Partition]:
    table = image[_TABLE_ADDRESS - board.firmware.offset :][:_TABLE_BYTES]
    rows = map(_Partition._make, _PARTITION.iter_unpack(table))
    return list(takewhile(lambda row: row.magic == _PARTITION_MAGIC, rows))


def _is_whole_program(board: Board, program: bytes) -> bool:
    magic, segments, chip, has_digest = _ESP_HEADER.unpack_from(program)
    end = _ESP_HEADER.size
    for _ in range(segments):
        end += _ESP_SEGMENT.size + _ESP_SEGMENT.unpack_from(program, end)[0]
    end = (end | 15) + 1  # A checksum byte ends the next 16.
    digest = hashlib.sha256(program[:end]).digest() * has_digest
    is_intact = len(program) >= end and program[end:].startswith(digest)
    return magic == _ESP_MAGIC and chip == _ESP_CHIPS[board.chip] and is_intact
