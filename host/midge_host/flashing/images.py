"""Reads MicroPython's firmware files. Half of one would leave a board that does not start."""

import hashlib
import struct
from dataclasses import dataclass

from midge_host.build import esp32, rp2
from midge_host.build.image import Refused
from midge_host.build.interpreter import Interpreter
from midge_host.common.boards import Board

_ESP_HEADER = struct.Struct("<BB10xH9x?")  # magic, segments, chip, whether a SHA-256 follows
_ESP_SEGMENT = struct.Struct("<4xI")  # its length
_ESP_MAGIC = 0xE9
_ESP_CHIPS = {"esp32": 0, "esp32c3": 5, "esp32s3": 9}
_APPLICATION = 0


@dataclass(frozen=True)
class Contents:
    version: tuple[int, ...]
    has_midge: bool
    has_psram: bool


def is_whole(board: Board, image: bytes) -> bool:
    """Tell whether image is all of a firmware for this board's chip."""
    try:
        if board.port == "rp2":
            return bool(rp2.from_uf2(image, board.chip))
        return _is_whole_esp(board, image)
    except Refused, struct.error:  # The second means that it ends too soon.
        return False


def as_written(board: Board, image: bytes) -> bytes:
    """Return a file with the same program, which is safe to interrupt where that is possible."""
    return rp2.to_uf2(rp2.from_uf2(image)) if board.chip == "rp2040" else image


def contents(board: Board, image: bytes) -> Contents | None:
    """Return what can be told of a whole image without running it, if anything."""
    try:
        if board.port == "rp2":
            interpreter = Interpreter(rp2.as_image(rp2.from_uf2(image, board.chip)))
        else:
            interpreter = Interpreter(esp32.as_image(image))
    except Refused:
        return None
    about = interpreter.implementation
    has_midge = b"midge/__init__.py" in interpreter.frozen.modules
    return Contents(about.version, has_midge, is_psram_build(about.machine))


def has_midge(board: Board, image: bytes) -> bool:
    found = contents(board, image)
    return bool(found and found.has_midge)


def is_psram_build(machine: str) -> bool:
    return "SPIRAM" in machine


def filesystem(board: Board, image: bytes, flash_bytes: int) -> range | None:
    """Return the offsets in flash at which a board that runs image keeps its files, if known."""
    if board.port == "rp2":
        try:
            return rp2.filesystem(rp2.from_uf2(image, board.chip))
        except Refused:
            return None
    start = filesystem_address(image)
    ends = (each.address + each.size for each in esp32.partitions(image) if each.address == start)
    return range(start, min(next(ends, flash_bytes), flash_bytes))


def written_end(board: Board, image: bytes) -> int:
    """Return the offset in flash up to which installing image writes."""
    if board.port == "rp2":
        return len(rp2.from_uf2(image, board.chip))
    return board.firmware.offset + len(image)


def filesystem_address(image: bytes) -> int:
    """Return where an ESP32 that runs image keeps its files."""
    partitions = esp32.partitions(image)
    named = (each.address for each in partitions if each.name.rstrip(b"\0") == b"vfs")
    return next(named, max(each.address + each.size for each in partitions))


def _is_whole_esp(board: Board, image: bytes) -> bool:
    starts = [each.address for each in esp32.partitions(image) if each.kind == _APPLICATION]
    return bool(starts) and all(
        _is_whole_program(board, image[start:])
        for start in (0, min(starts) - board.firmware.offset)  # the bootloader and MicroPython
    )


def _is_whole_program(board: Board, program: bytes) -> bool:
    magic, segments, chip, has_digest = _ESP_HEADER.unpack_from(program)
    end = _ESP_HEADER.size
    for _ in range(segments):
        end += _ESP_SEGMENT.size + _ESP_SEGMENT.unpack_from(program, end)[0]
    end = (end | 15) + 1  # A checksum byte ends the next 16.
    digest = hashlib.sha256(program[:end]).digest() * has_digest
    is_intact = len(program) >= end and program[end:].startswith(digest)
    return magic == _ESP_MAGIC and chip == _ESP_CHIPS[board.chip] and is_intact
