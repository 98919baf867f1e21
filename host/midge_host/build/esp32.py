"""An ESP32's firmware file, and freezing modules into the application that it holds.

The file is the flash from the bootloader on: that, the partition table and the application. The
application has one segment of data and one of text that run from flash, mapped in pages of
64 KiB. Frozen modules lengthen the data. Their machine code cannot run from there, so it goes
into what the text leaves of its last page. Nothing but the application changes.
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from itertools import takewhile
from typing import Any, NamedTuple

from esptool import FatalError
from esptool.bin_image import ELFSection, LoadFirmwareImage

from midge_host.build import freezer, mpy
from midge_host.build.esp32_code import Reference, riscv_references, xtensa_references
from midge_host.build.esp32_heap import bound_on_riscv, bound_on_xtensa
from midge_host.build.image import Image, NoRoomForMachineCode, Refused, Segment, only

_PAGE_BYTES = 1 << 16
_PREFETCH_BYTES = 16  # The processor may read this far past the last instruction.
_PADDING_BYTES = 256  # at most, in the machine code and between the file's segments
_MOST_SEGMENTS = 16  # that the bootloader takes
_CHIP_AT = 12  # in a program's header
_TABLE_ADDRESS, _TABLE_BYTES = 0x8000, 0xC00
_PARTITION = struct.Struct("<2sBxII16s4x")
_PARTITION_MAGIC = b"\xaaP"
_APPLICATION = 0
_EVERYWHERE = range(1 << 32)
_MOST_CLEARED_BYTES = 128 << 10  # of variables that start as zero
_BESIDE_BYTES = 24  # between two references that one expression makes

_Search = Callable[[Image, int, range], Iterator[Reference]]


class _Chip(NamedTuple):
    name: str  # as esptool spells it
    offset: int  # of the file in flash
    references: _Search
    bound_heap: Callable[[Image, Callable[[bytes], int]], None]


_CHIPS = {
    0: _Chip("esp32", 0x1000, xtensa_references, bound_on_xtensa),
    5: _Chip("esp32c3", 0, riscv_references, bound_on_riscv),
    9: _Chip("esp32s3", 0, xtensa_references, bound_on_xtensa),
}


class Partition(NamedTuple):
    magic: bytes
    kind: int
    address: int
    size: int
    name: bytes


def partitions(firmware: bytes) -> list[Partition]:
    table = firmware[_TABLE_ADDRESS - _chip(firmware).offset :][:_TABLE_BYTES]
    if len(table) < _TABLE_BYTES:
        raise Refused("it has no partition table")
    rows = map(Partition._make, _PARTITION.iter_unpack(table))
    return list(takewhile(lambda row: row.magic == _PARTITION_MAGIC, rows))


def as_image(firmware: bytes) -> Image:
    return _Application(firmware).image


def freeze(firmware: bytes, modules: Mapping[str, bytes], spare: Sequence[Set[str]] = ()) -> bytes:
    """Return the firmware with modules frozen in, and with a bound on the growth of its heap."""
    application = _Application(firmware)
    image, search = application.image, application.chip.references
    data, text = application.mapped("DROM"), application.mapped("IROM")
    machine_code = bytearray()

    def place_native(code: bytes) -> int:
        address = text.end + len(machine_code)
        machine_code.extend(code + bytes(-len(code) % 4))
        return address

    application.chip.bound_heap(image, place_native)
    bodies = (
        body for each in modules.values() for body in mpy.read_module(each).code.machine_code()
    )
    data_room = application.room - sum(map(len, bodies)) - _PADDING_BYTES
    space = freezer.Space(data.end, data_room, _take_ram(application))
    frozen = freezer.freeze(image, modules, space, spare, place_native)
    room = max(0, -text.end % _PAGE_BYTES - _PREFETCH_BYTES)
    if len(machine_code) > room:
        raise NoRoomForMachineCode(
            f"the machine code takes {len(machine_code)} bytes, and its text has room for {room}"
        )
    added = frozen.data + bytes(-len(frozen.data) % 4)

    edits = [(end, data.end + len(added)) for end in _reserved_ends(image, search, data)]
    for old, new in frozen.moves.items():
        references = list(search(image, old, _EVERYWHERE))
        if not references:
            raise Refused(f"no code is seen to use the table at {old:#x}")
        edits += [(reference, new) for reference in references]
    for reference, address in edits:
        reference.redirect(image, address)
    data.data += added
    text.data += machine_code
    return application.save()


def _take_ram(application: _Application) -> int:
    """Lengthen the program's variables, and return the address of what they gain.

    ESP-IDF lists the regions that its heap must leave alone. One starts with the variables that
    have initial values, and ends some way after them.
    """
    data, variables = Image([application.mapped("DROM")]), application.segments("DRAM")
    if not variables:
        raise Refused("it has no variables in RAM")
    start, loaded = min(each.address for each in variables), max(each.end for each in variables)
    ends = (at + 4 for at in data.find_word(start))
    place = only(
        (at for at in ends if loaded < data.word(at) < loaded + _MOST_CLEARED_BYTES),
        "the start of the system heap",
    )
    address = data.word(place)
    data.set_word(place, address + freezer.RAM_BYTES)
    return address


def _reserved_ends(image: Image, search: _Search, data: Segment) -> list[Reference]:
    """Find `_rodata_reserved_end`, past which ESP-IDF would map other things over the modules.

    Other symbols have the same value and must keep it, but only this one is used together with
    the start of the data. An S3 uses the pair twice.
    """
    starts = [start.place for start in search(image, data.address, _EVERYWHERE)]
    if not starts:
        raise Refused("no code is seen to use the start of the mapped data")
    return [
        only(
            search(image, data.end, range(start - _BESIDE_BYTES, start + _BESIDE_BYTES + 1)),
            "the end of the mapped data",
        )
        for start in starts
    ]


def _chip(firmware: bytes) -> _Chip:
    if len(firmware) <= _CHIP_AT or firmware[_CHIP_AT] not in _CHIPS:
        raise Refused("it is not firmware for an ESP32, an ESP32-C3 or an ESP32-S3")
    return _CHIPS[firmware[_CHIP_AT]]


class _Application:
    """The application in a firmware file. esptool reads it, and lays it out again."""

    def __init__(self, firmware: bytes) -> None:
        self.chip = _chip(firmware)
        self._partition = only(
            (each for each in partitions(firmware) if each.kind == _APPLICATION),
            "the application's partition",
        )
        start = self._partition.address - self.chip.offset
        self._before = firmware[:start]
        self.room = start + self._partition.size - len(firmware)
        self._file = self._load(firmware[start:])
        self.image = Image(
            Segment(each.addr, bytearray(each.data))
            for each in self._file.segments
            if each.addr  # Padding has no address.
        )

    def segments(self, kind: str) -> list[Segment]:
        """Return those in a region that esptool knows as DRAM, DROM or IROM."""
        regions = self._file.ROM_LOADER.MEMORY_MAP
        ranges = [range(start, end) for start, end, name in regions if name == kind]
        return [each for each in self.image.segments if any(each.address in at for at in ranges)]

    def mapped(self, kind: str) -> Segment:
        return only(self.segments(kind), f"the {kind} segment")

    def save(self) -> bytes:
        self._file.segments = [
            ELFSection(b"", each.address, bytes(each.data), 0)
            for each in sorted(self.image.segments, key=lambda each: each.address)
        ]
        self._file.merge_adjacent_segments()  # They were split to pad the ones that are mapped.
        program: bytes = self._file.save(None)
        if len(program) > self._partition.size:
            raise Refused(
                f"with Midge it takes {len(program) >> 10} KiB, "
                f"and its partition has {self._partition.size >> 10} KiB"
            )
        if len(self._load(program).segments) > _MOST_SEGMENTS:
            raise Refused("with Midge it has more segments than the bootloader takes")
        return self._before + program

    def _load(self, program: bytes) -> Any:
        try:
            file = LoadFirmwareImage(self.chip.name, program)
        except FatalError, RuntimeError, TypeError, struct.error:
            raise Refused("its application is not whole") from None
        if not (file.append_digest and file.stored_digest == file.calc_digest):
            raise Refused("its application does not have the right SHA-256")
        if len(program) != file.data_length + len(file.stored_digest):
            raise Refused("something follows its application, such as a signature")
        return file
