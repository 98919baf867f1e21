"""Makes an ESP32's MicroPython leave part of the system heap to the network.

When an allocation finds no gap, MicroPython asks gc_get_max_new_split() for the largest free
block of the system heap, and may take all of it. Wi-Fi then never sends again, and nothing in
Python can forbid that. So the function is made to answer NETWORK_BYTES less, and the allocation
raises MemoryError, as it would on a Pico.

A negative answer reads as a huge one. MicroPython then asks for as much again as its heap has,
which is more than NETWORK_BYTES, and gets nothing.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from midge.board.heap import NETWORK_BYTES
from midge_host.build.esp32_code import Pair
from midge_host.build.image import Image, Refused, Segment, Unmapped, only, pack_words
from midge_host.build.interpreter import Interpreter, name_object

_MEM_FREE_BYTES, _GC_INFO_BYTES = 24, 512  # in which each of them makes the call that is followed

# entry a1, 32; l32r a10, the kind of memory; call8; mov.n a2, a10; retw.n; padding
_XTENSA_BODY = re.compile(rb"\x36\x41\x00\xa1..[\x25\x65\xa5\xe5]..\x2d\x0a\x1d\xf0\0\0\0", re.S)
_CALL8 = 0x25
_MOVI_A10_BYTE_MEMORY = b"\x0c\x4a"  # MALLOC_CAP_8BIT finds the same blocks, and is a byte shorter.

_LUI_A0_DEFAULT_MEMORY = b"\x05\x65"  # MALLOC_CAP_DEFAULT. A jump follows.
_JUMP, _CALL = 0x06F, 0x0EF  # `jal` with no link, and with ra
_JUMP_BITS = (20, *range(10, 0, -1), 11, *range(19, 11, -1))  # of its distance, from bit 31 down
_RISCV_WRAPPER = (
    0xFF010113,  # addi sp, sp, -16
    0x00112623,  # sw ra, 12(sp)
    0x000002B7,  # lui t0, ...
    0x00028293,  # addi t0, t0, ...: the function that finds the largest block
    0x000280E7,  # jalr t0
    0x000002B7,  # lui t0, ...
    0x00028293,  # addi t0, t0, ...: NETWORK_BYTES
    0x40550533,  # sub a0, a0, t0
    0x00C12083,  # lw ra, 12(sp)
    0x01010113,  # addi sp, sp, 16
    0x00008067,  # ret
)


def bound_on_xtensa(image: Image, place_code: Callable[[bytes], int]) -> None:
    """Rewrite the function where it stands. Its padding has room for the subtraction."""
    function = _find(image, _xtensa_calls, lambda at: bool(_XTENSA_BODY.match(image.read(at, 16))))
    old = image.read(function, 16)
    half = -(NETWORK_BYTES // 2) >> 8 & 0xFF  # `addmi` adds 256 times a signed byte.
    subtract = bytes([0x22, 0xDA, half, 0x22, 0xD2, half])  # addmi a2, a10; addmi a2, a2
    # The call moves by a byte, but stays in the word from which its distance is counted.
    new = old[:3] + _MOVI_A10_BYTE_MEMORY + old[6:9] + subtract + old[11:13]
    for at in range(0, len(new), 4):
        image.set_word(function + at, int.from_bytes(new[at : at + 4], "little"))


def bound_on_riscv(image: Image, place_code: Callable[[bytes], int]) -> None:
    """The function is a jump to ESP-IDF. Send it through a wrapper that subtracts."""

    def is_right(at: int) -> bool:
        return image.read(at, 2) == _LUI_A0_DEFAULT_MEMORY and image.word(at + 2) & 0xFFF == _JUMP

    jump = _find(image, _riscv_calls, is_right) + 2
    wrapper = Segment(0, bytearray(pack_words(*_RISCV_WRAPPER)))
    Pair(8, 12).redirect(Image([wrapper]), _jump_target(image, jump))
    Pair(20, 24).redirect(Image([wrapper]), NETWORK_BYTES)
    distance = place_code(bytes(wrapper.data)) - jump
    if not 0 < distance < 1 << 20:
        raise Refused("the end of its text is too far from the function that lets its heap grow")
    fields = sum((distance >> bit & 1) << 31 - index for index, bit in enumerate(_JUMP_BITS))
    image.set_word(jump, fields | _JUMP)


def _find(
    image: Image,
    calls: Callable[[Image, int, int], Iterator[int]],
    is_right: Callable[[int], bool],
) -> int:
    """Other functions have its shape, but gc.mem_free() calls gc_info(), which calls this one."""
    name = Interpreter(image).numbers.get(b"mem_free", 0)
    found = set()
    for mention in image.find_word(name_object(name)):
        with suppress(Unmapped):
            mem_free = image.word(image.word(mention + 4) + 4)
            for gc_info in calls(image, mem_free, _MEM_FREE_BYTES):
                for function in calls(image, gc_info, _GC_INFO_BYTES):
                    with suppress(Unmapped):  # Bytes within an instruction may look like a call.
                        if is_right(function):
                            found.add(function)
    return only(found, "the function that lets its heap grow")


def _xtensa_calls(image: Image, start: int, count: int) -> Iterator[int]:
    for at in range(start, start + count):
        if (word := image.word(at)) & 0x3F == _CALL8:
            yield (at & ~3) + 4 + 4 * _signed(word >> 6 & 0x3FFFF, 18)


def _riscv_calls(image: Image, start: int, count: int) -> Iterator[int]:
    places = range(start, start + count, 2)
    return (_jump_target(image, at) for at in places if image.word(at) & 0xFFF == _CALL)


def _jump_target(image: Image, jump: int) -> int:
    word = image.word(jump)
    distance = sum((word >> 31 - index & 1) << bit for index, bit in enumerate(_JUMP_BITS))
    return jump + _signed(distance, 21)


def _signed(value: int, bits: int) -> int:
    return value - (value >> bits - 1 << bits)
