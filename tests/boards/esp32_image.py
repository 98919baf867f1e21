"""ESP32 firmware files, assembled around the real tables of the Pico's MicroPython.

The data is the Pico's whole program, at its own addresses. The text is a few instructions that
refer to it as an ESP32's compilers do. None of it can run.
"""

import struct
from functools import cache

from esptool.bin_image import ELFSection, ESP32C3FirmwareImage, ESP32FirmwareImage

from midge_host.build import rp2
from midge_host.build.image import Image, Segment, pack_words
from midge_host.build.interpreter import Interpreter, name_object
from tests.boards.blank import BOOTLOADER_AT, esp_firmware
from tools.pico import install

FILES = {"esp32": ESP32FirmwareImage, "esp32c3": ESP32C3FirmwareImage}
DATA = rp2.FLASH_ADDRESS + 0x20
TEXT = {"esp32": 0x400D0020, "esp32c3": 0x42000020}
RAM = {"esp32": 0x3FFB0000, "esp32c3": 0x3FC90000}
VARIABLE_BYTES = 0x9000  # after which the system heap starts
# What the text refers to, 16 bytes apart. The last is another symbol with the value of the second.
REFERENCES = {"start": 0, "end": 1, "pool": 4, "names": 5, "modules": 6, "same as the end": 7}
MEM_FREE, GC_INFO, MAX_NEW_SPLIT, LOOKALIKE, LARGEST_BLOCK = 0x100, 0x200, 0x600, 0x620, 0x640


def map_the_picos_flash(monkeypatch, chip):
    """Tell esptool that this chip maps its data where a Pico does."""
    rom, window = FILES[chip].ROM_LOADER, [rp2.FLASH_ADDRESS, rp2.FLASH_ADDRESS + (4 << 20)]
    others = [region for region in rom.MEMORY_MAP if region[2] != "DROM"]
    monkeypatch.setattr(rom, "MEMORY_MAP", [*others, [*window, "DROM"]])
    monkeypatch.setattr(rom, "DROM_MAP_START", window[0])
    monkeypatch.setattr(rom, "DROM_MAP_END", window[1])


@cache
def _tables():
    program = install.firmware().read_bytes()
    program = rp2.from_uf2(program) if program.startswith(b"UF2\n") else program
    reserved = [at for start in RAM.values() for at in (start, start + VARIABLE_BYTES)]
    padding = bytes(-len(program) % 4 + 4)
    data = Segment(DATA, bytearray(program[0x20:] + padding + pack_words(*reserved)))
    interpreter = Interpreter(Image([data]))
    frozen = interpreter.frozen
    tables = interpreter.last_pool, frozen.names_address, frozen.modules_address
    addresses = dict(zip(REFERENCES, (DATA, data.end, *tables, data.end), strict=True))
    for address in addresses.values():  # The Pico's own code goes on referring to them.
        for place in list(Image([data]).find_word(address)):
            Image([data]).set_word(place, 0)
    return bytes(data.data), addresses, interpreter.numbers[b"mem_free"]


def addresses():
    return _tables()[1]


def _xtensa(values):
    def call(at, target):
        return ((target - (at & ~3) - 4) // 4 << 6 & 0xFFFFFF | 0x25).to_bytes(3, "little")

    def largest_block(at):
        return b"\x36\x41\x00\xa1\x00\xff" + call(at + 6, LARGEST_BLOCK) + b"\x2d\x0a\x1d\xf0"

    code = {16 * REFERENCES[name]: pack_words(at) + b"\xa1\xff\xff" for name, at in values.items()}
    code |= {MEM_FREE + 5: call(MEM_FREE + 5, GC_INFO)}
    code |= {GC_INFO + 272: call(GC_INFO + 272, MAX_NEW_SPLIT)}
    return code | {at: largest_block(at) for at in (MAX_NEW_SPLIT, LOOKALIKE)}


def _riscv(values):
    def jal(link, distance):  # forwards, and by less than 2 KiB
        return pack_words(distance << 20 | link << 7 | 0x6F)

    def load(value):
        return pack_words(value + 0x800 & ~0xFFF | 0x537, (value & 0xFFF) << 20 | 0x50513)

    code = {16 * REFERENCES[name]: load(at) for name, at in values.items()}
    code |= {MEM_FREE + 6: jal(1, GC_INFO - MEM_FREE - 6)}
    code |= {GC_INFO + 204: jal(1, MAX_NEW_SPLIT - GC_INFO - 204)}
    return code | {
        at: b"\x05\x65" + jal(0, LARGEST_BLOCK - at - 2) for at in (MAX_NEW_SPLIT, LOOKALIKE)
    }


def loaded_address(image, chip, name):
    at = TEXT[chip] + 16 * REFERENCES[name]
    if chip == "esp32":
        return image.word(at)
    return (image.word(at) & ~0xFFF) + (struct.unpack("<i", image.read(at + 4, 4))[0] >> 20)


def assemble(chip, text_bytes=0x1000, without=(), overwrite=None):
    """`without` names references to leave out, and `overwrite` maps offsets in the text to code."""
    data, values, mem_free = _tables()
    image = Image([Segment(DATA, bytearray(data))])
    (mention,) = image.find_word(name_object(mem_free))
    image.set_word(image.word(mention + 4) + 4, TEXT[chip] + MEM_FREE)

    values = {name: at for name, at in values.items() if name not in without}
    text = bytearray(text_bytes)
    for at, code in ((_xtensa if chip == "esp32" else _riscv)(values) | (overwrite or {})).items():
        text[at : at + len(code)] = code

    file = FILES[chip]()
    segments = {DATA: image.segments[0].data, TEXT[chip]: text, RAM[chip]: bytes(range(256)) * 99}
    file.segments = [ELFSection(b"", at, bytes(each), 0) for at, each in segments.items()]
    return esp_firmware(chip)[: 0x10000 - BOOTLOADER_AT[chip]] + file.save(None)
