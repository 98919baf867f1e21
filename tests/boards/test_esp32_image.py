"""Freezing into an ESP32's firmware, as far as that shows without an ESP32 to start it on."""

import pytest
from esptool.bin_image import LoadFirmwareImage

from midge.board.heap import NETWORK_BYTES
from midge_host.build import edit, esp32, firmware, freezer, mpy
from midge_host.build.esp32_code import riscv_references, xtensa_references
from midge_host.build.image import Image, NoRoomForMachineCode, Refused, Segment, pack_words
from tests.boards import esp32_image
from tests.boards.blank import BOOTLOADER_AT, esp_firmware
from tests.boards.esp32_image import (
    DATA,
    GC_INFO,
    LARGEST_BLOCK,
    LOOKALIKE,
    MAX_NEW_SPLIT,
    RAM,
    TEXT,
    VARIABLE_BYTES,
    assemble,
    loaded_address,
)

EVERYWHERE = range(1 << 32)
C3_ROOM_BYTES = 10_400  # for Midge's machine code, in ESP32_GENERIC_C3 1.27.0
CODE, TABLE = 0x42000020, 0x3C1671BC
# As an assembler encodes them.
LUI_S0, ADDI_S0_S0 = bytes.fromhex("3774163c"), bytes.fromhex("1304c41b")  # TABLE, in halves
ADDI_A5_S0, ADDI_A4_S0_8 = bytes.fromhex("9307c41b"), bytes.fromhex("13078400")
SHORT_NOP = b"\x01\x00"
L32R_THE_WORD_BEFORE = b"\xa1\xff\xff"


def code(*instructions, data=b""):
    text = bytearray(b"".join(instructions) + bytes(4))
    return Image([Segment(CODE, text), Segment(0x3C000020, bytearray(data))])


def test_a_riscv_pair_is_rewritten_with_the_carry_of_its_lower_half():
    image = code(SHORT_NOP, LUI_S0, SHORT_NOP, ADDI_S0_S0, ADDI_A4_S0_8)
    (pair,) = riscv_references(image, TABLE, EVERYWHERE)
    pair.redirect(image, 0x3C1AD804)  # lui s0, 0x3c1ae; addi s0, s0, -2044
    expected = bytes.fromhex("37e41a3c") + SHORT_NOP + bytes.fromhex("13044480") + ADDI_A4_S0_8
    assert image.read(CODE + 2, len(expected)) == expected


def test_a_neighbour_with_the_same_upper_half_is_no_reference():
    image = code(LUI_S0, ADDI_A4_S0_8, LUI_S0, ADDI_A5_S0)
    assert [pair.place for pair in riscv_references(image, TABLE, EVERYWHERE)] == [CODE + 8]


@pytest.mark.parametrize(
    ("search", "image"),
    [
        (riscv_references, code(LUI_S0, ADDI_A5_S0, ADDI_A4_S0_8)),
        (riscv_references, code(LUI_S0, ADDI_A4_S0_8, ADDI_A5_S0)),
        (riscv_references, code(LUI_S0, ADDI_S0_S0, data=pack_words(TABLE))),
        (xtensa_references, code(pack_words(TABLE, 0), L32R_THE_WORD_BEFORE)),
        (xtensa_references, code(data=pack_words(TABLE) + L32R_THE_WORD_BEFORE)),
    ],
)
def test_an_address_in_any_other_form_is_refused(search, image):
    with pytest.raises(Refused, match="not understood"):
        list(search(image, TABLE, EVERYWHERE))


@pytest.mark.parametrize("chip", BOOTLOADER_AT)
def test_only_a_whole_firmware_is_read(chip):
    whole = esp_firmware(chip)
    assert esp32.as_image(whole).read(0x40080000, 3) == b"\0\1\2"
    flipped = whole[:-999] + bytes([whole[-999] ^ 1]) + whole[-998:]
    cuts = [whole[:size] for size in (0, 13, 0x7500, 0xF000, 0x10004, 0x10100, -40, -33, -1)]
    for faulty in *cuts, flipped, whole + b"signature", b"UF2\n" * 30000:
        with pytest.raises(Refused):
            esp32.as_image(faulty)


def machine_code_bytes(architecture):
    files = firmware.compiled_modules(architecture, "midge")
    bodies = {name: mpy.read_module(data).code.machine_code() for name, data in files.items()}
    return {name: size for name, each in bodies.items() if (size := sum(map(len, each)))}


def test_the_official_c3_image_has_room_for_the_machine_code_that_every_message_needs():
    sizes = machine_code_bytes("rv32imc")
    assert sizes.keys() == set(firmware.KERNELS)
    assert sum(sizes[name] for name in firmware.KERNELS[:3]) < C3_ROOM_BYTES


@pytest.fixture(params=["esp32", "esp32c3"])
def chip(request, monkeypatch):
    esp32_image.map_the_picos_flash(monkeypatch, request.param)
    return request.param


def modules():
    return firmware.frozen_modules("armv6m")  # The tables accept no other machine code.


@pytest.mark.pico
@pytest.mark.timeout(900)
class TestAroundRealTables:
    def test_the_bootloader_can_map_and_verify_the_result(self, chip):
        plain, start = assemble(chip), 0x10000 - BOOTLOADER_AT[chip]
        frozen = esp32.freeze(plain, modules())
        assert frozen[: start + 1] == plain[: start + 1]
        file = LoadFirmwareImage(chip, frozen[start:])
        assert file.stored_digest == file.calc_digest
        assert file.checksum == file.calculate_checksum()
        mapped = [each for each in file.segments if file.is_flash_addr(each.addr)]
        assert [(each.file_offs + 8 - each.addr) % 0x10000 for each in mapped] == [0, 0]
        in_ram = [each.data for each in file.segments if RAM[chip] <= each.addr < 0x40000000]
        assert b"".join(in_ram) == bytes(range(256)) * 99

    def test_the_code_leads_to_the_new_tables_and_reserves_them(self, chip):
        plain, old = assemble(chip), esp32_image.addresses()
        image = esp32.as_image(esp32.freeze(plain, modules()))
        text, placed = next(each for each in image.segments if each.address == TEXT[chip]), []

        def find_in_text(machine_code):
            placed.append(text.data.index(machine_code, 0x1000))
            return text.address + placed[-1]

        ram, before = RAM[chip] + VARIABLE_BYTES, esp32.as_image(plain)
        expected = freezer.freeze(
            before, modules(), freezer.Space(old["end"], 1 << 20, ram), (), find_in_text
        )
        assert len(list(image.find_word(RAM[chip], ram + freezer.RAM_BYTES))) == 1
        assert placed and not any(offset % 4 for offset in placed)
        assert image.read(old["end"], len(expected.data)) == expected.data
        data_end = next(each.end for each in image.segments if each.address == DATA)
        moved = {name: expected.moves[old[name]] for name in ("pool", "names", "modules")}
        loaded = {name: loaded_address(image, chip, name) for name in old}
        assert loaded == old | moved | {"end": data_end}

    def test_only_the_function_that_lets_the_heap_grow_keeps_memory_back(self, chip):
        plain = assemble(chip)
        before, after = esp32.as_image(plain), esp32.as_image(esp32.freeze(plain, modules()))
        function, lookalike = TEXT[chip] + MAX_NEW_SPLIT, TEXT[chip] + LOOKALIKE
        assert after.read(lookalike, 16) == before.read(lookalike, 16)
        if chip == "esp32":
            body = after.read(function, 16)
            assert body[5:8] == before.read(function + 6, 3)
            assert (body[10] + body[13] - 512) * 256 == -NETWORK_BYTES
        else:
            assert after.word(function + 2) == 0x1FF0006F  # j 0x9fe, to the old end of the text
            pairs = {TEXT[chip] + LARGEST_BLOCK: 0x1008, NETWORK_BYTES: 0x1014}
            for value, offset in pairs.items():
                (pair,) = riscv_references(after, value, EVERYWHERE)
                assert pair.place == TEXT[chip] + offset

    def test_bytecode_fits_where_machine_code_would_cross_a_page(self, chip):
        plain = assemble(chip, text_bytes=0xFF00)
        with pytest.raises(NoRoomForMachineCode):
            esp32.freeze(plain, modules())
        image = esp32.as_image(esp32.freeze(plain, firmware.frozen_modules("")))
        assert image.read(loaded_address(image, chip, "names"), 5) == b"_boot"

    @pytest.mark.parametrize("kept", [0, 1, 3, 4])
    def test_machine_code_gives_way_one_file_at_a_time(self, chip, kept):
        sizes = machine_code_bytes("armv6m")
        room = sum(sizes[name] for name in firmware.KERNELS[:kept]) + 128 & ~3
        plain = assemble(chip, text_bytes=0x10000 - TEXT[chip] % 0x10000 - room)
        frozen, slow = edit.freeze_esp32(plain, modules())
        assert slow == list(firmware.KERNELS[kept:])
        for name in firmware.KERNELS:
            bodies = mpy.read_module(modules()[name]).code.machine_code()
            assert all(body in frozen for body in bodies) == (name not in slow)

    def test_an_application_that_would_reach_the_filesystem_is_refused(self, chip):
        partition, smaller = pack_words(0x10000, 0x1F0000), pack_words(0x10000, 0x80000)
        with pytest.raises(Refused, match="its partition has 512 KiB"):
            esp32.freeze(assemble(chip).replace(partition, smaller, 1), modules())

    @pytest.mark.parametrize("name", ["start", "end", "pool", "names", "modules"])
    def test_a_missing_reference_is_refused(self, chip, name):
        with pytest.raises(Refused, match=r"no code is seen|no candidates for the end"):
            esp32.freeze(assemble(chip, without=[name]), modules())

    def test_a_heap_that_cannot_be_bounded_is_refused(self, chip):
        with pytest.raises(Refused, match="lets its heap grow"):
            esp32.freeze(assemble(chip, overwrite={GC_INFO: bytes(512)}), modules())
