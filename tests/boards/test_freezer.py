"""Modules that the freezer adds to an image behave as those that a build compiles in."""

import math
import struct
from ast import literal_eval
from functools import cache

import pytest

from midge_host.build import firmware, freezer, parts, rp2
from midge_host.build.image import Refused, pack_words
from midge_host.build.interpreter import Interpreter
from midge_host.common.paths import FIRMWARE
from tools.pico import install
from tools.pico.emulator import Pico, flash_image

pytestmark = [pytest.mark.pico, pytest.mark.timeout(900)]


@cache
def plain(board="pico"):
    program = install.firmware(board).read_bytes()
    return rp2.from_uf2(program) if program.startswith(b"UF2\n") else program


def frozen(program, unused=("computer", "esp32", "upstreams", "sockets", "downlinks")):
    return rp2.freeze(program, firmware.frozen_modules("armv6m"), firmware.spare_modules(unused))


def run(program, script, board="pico", files=None):
    with Pico(flash_image(files, board=board, program=program)) as pico:
        return pico.run(script)


SITE = """
import gc, sys
gc.collect()
before = gc.mem_free()
from midge import Broker
limits = {"clients": 4, "subscriptions": 32, "retained": 64}
settings = {"store": {"size": 65536}, "uplink": {"via": []}, "messaging": True, "limits": limits}
broker = Broker(settings)
gc.collect()
heap = before - gc.mem_free()
for number in range(20):
    broker.publish("tank/%d/level" % number, {"litres": number / 4}, retain=True)
broker.close()

broker, seen = Broker(settings), []
broker.subscribe("tank/+/level", lambda message: seen.append((message.topic, message.payload)))
for _ in range(50):
    broker.poll()
broker.close()

def describe(value):
    if isinstance(value, type):
        return sorted(dir(value))
    return repr(value) if type(value) in (int, float, str, bytes) else type(value).__name__

globals_ = {}
for name in NAMES:
    __import__(name)
    module = sys.modules[name].__dict__
    globals_[name] = {key: describe(module[key]) for key in module}
from midge.kernels import walk
print((heap, sorted(seen), repr(walk)))
for name in NAMES:
    print(name, sorted(globals_[name].items()))
"""


@pytest.mark.parametrize("board", ["pico", "pico-w"])
def test_midge_frozen_in_is_the_same_as_midge_compiled_in(board):
    layers = ("mqtt", "store", "topics")
    paths = [path for layer in layers for path in (FIRMWARE / "midge" / layer).glob("[a-z]*.py")]
    names = sorted(f"midge.{path.parent.name}.{path.stem}" for path in paths)
    names.remove("midge.store.medium")  # only for type checkers
    script = f"NAMES = {names}\n{SITE}"
    added = frozen(plain(board))
    compiled = install.frozen_firmware(board).read_bytes()
    ours, theirs = (run(program, script, board).splitlines() for program in (added, compiled))

    (our_heap, *our_results), (their_heap, *their_results) = map(literal_eval, (ours[0], theirs[0]))
    assert our_results == their_results
    assert len(our_results[0]) == 20 and our_results[1] == "<function>"  # Bytecode shows its name.
    assert ours[1:] == theirs[1:] and len(ours) > len(names)
    assert our_heap < their_heap - 8_000  # As many of its functions as fit are in flash.


SAMPLE = r"""
INTS = 0, -1, 2**30 - 1, 2**30, -(2**30), -(2**30) - 1, 0xFFFFFFFF, 2**48, -(10**30)
TEXTS = "", "append", "é✓", "a\0b", "a\0c", "\0", "short enough", "too long to be given a number"
OTHERS = None, True, False, (), ((1, ("deep", b"\0\xff")), b""), 0.1, -2.5e-20, 1e30
def counting(n):
    yield from (lambda: range(n))()
def plain_generator():
    yield 1
class Thing:
    def closure(self, a, *, b=2):
        return lambda: a + b
@micropython.viper
def total(data: ptr8, n: int) -> int:
    t = 0
    for i in range(n):
        t += data[i]
    return t + int(len(TEXTS))
def fail():
    raise ValueError("here")
"""
EXAMINATION = r"""
import sample, sys
print(sample.INTS, [n + 1 for n in sample.INTS], sample.TEXTS, sample.OTHERS)
# A string that is built at run time must find the frozen one, by number or by hash.
built = ["".join(list(text)) for text in sample.TEXTS]
print([dict(zip(sample.TEXTS, range(99)))[text] for text in built], built == list(sample.TEXTS))
print({b"\0\xff": 1}[sample.OTHERS[4][0][1][1]], hasattr(sample, "".join(["count", "ing"])))
print(list(sample.counting(3)), list(sample.plain_generator()), sample.Thing().closure(1)())
print(sample.total(b"abc", 3))
try:
    sample.fail()
except ValueError as error:
    sys.print_exception(error)
import asyncio, rp2  # The image's own frozen modules are still there.
"""


def test_every_kind_of_constant_and_function_is_as_it_would_be_from_a_file():
    code = firmware.compile_module("sample.py", SAMPLE.encode(), "armv6m")
    from_file = run(plain(), EXAMINATION, files={"sample.mpy": code})
    assert "[0, 1, 2, 3, 4, 5, 6, 7] True" in from_file and "line 19, in fail" in from_file
    assert run(rp2.freeze(plain(), {"sample.py": code}), EXAMINATION) == from_file


def test_only_the_words_that_lead_to_three_tables_and_the_heap_change():
    image = rp2.as_image(plain())
    interpreter = Interpreter(image)
    edited = rp2.as_image(frozen(plain()))
    pairs = zip(
        *(each.words(rp2.FLASH_ADDRESS, len(plain()) // 4) for each in (image, edited)), strict=True
    )
    replaced = [old for old, new in pairs if old != new]
    lists = interpreter.frozen
    tables = interpreter.last_pool, lists.names_address, lists.modules_address
    heap = rp2.python_heap(image).memory
    assert set(replaced) == {*tables, heap.start} and len(replaced) <= 8
    assert rp2.python_heap(edited).memory == heap[freezer.RAM_BYTES :]


USUAL_HEAP = """
import gc
from midge import broker, launch
from midge.features import access, admin, snapshot
from midge.features.health import reporter
from midge.io import serial, tcp, udp
from midge.mesh import uplink
from midge.mqtt import fast_path
gc.collect()
print(gc.mem_alloc())
"""


def usual_heap(room_kibibytes, unused=()):
    """Return the heap that the usual modules take, if the image has so much flash for Midge."""
    program = plain("pico-w")
    padded = program.ljust(rp2.filesystem(program).start - (room_kibibytes << 10), b"\xff")
    return int(run(frozen(padded, unused), USUAL_HEAP, "pico-w"))


def test_what_the_settings_do_not_use_gives_way_before_the_heap_does():
    """A Pico W's image leaves 344 KiB. An ESP32's leaves as good as 324, which costs some heap."""
    least, unused = (
        usual_heap(600),
        parts.unused("rp2", True, {"uplink": {"via": [{"type": "udp"}]}}),
    )
    assert usual_heap(344, unused) < least + 500
    assert usual_heap(324, unused) < least + 3000


def test_twins_give_way_when_flash_is_short():
    whole = len(frozen(plain("pico-w"), ())) - len(plain("pico-w")) >> 10
    assert usual_heap(whole - 30) > usual_heap(whole + 4) + 2000


def test_a_part_that_was_left_out_says_what_to_do():
    padded = plain().ljust(rp2.filesystem(plain()).start - (300 << 10), b"\xff")
    script = "from midge import Broker; Broker({'store': {'size': 65536}, 'messaging': True})"
    with pytest.raises(RuntimeError, match=r"no room for midge.features.messaging.* `midge flash`"):
        run(frozen(padded, parts.unused("rp2", False, {})), script)


def with_a_copy_of(address_of, size):
    def change(program, interpreter):
        padded = program + bytes(-len(program) % 4)
        return padded + rp2.as_image(program).read(address_of(interpreter), size)

    return change


def replacing(old, new):
    return lambda program, _: program.replace(old, new)


def with_a_stray_pointer(program, interpreter):
    return program + bytes(2048 + -len(program) % 4) + pack_words(interpreter.last_pool)


DOUBTFUL = {
    "no candidates for the first names": replacing(b"__dir__", bytes(7)),
    "no candidates for the start of Python's heap": replacing(pack_words(rp2.RAM.stop), bytes(4)),
    "2 candidates for the table of functions": with_a_copy_of(lambda i: i.function_table, 400),
    "2 candidates for the next pool": with_a_copy_of(lambda i: i.last_pool, 24),
    "2 candidates for the tables of frozen": with_a_copy_of(lambda i: i.frozen.names_address, 999),
    "no candidates for a single-precision": replacing(struct.pack("<f", math.pi), bytes(4)),
    "no candidates for the place of the filesystem": replacing(b"\x07\x00MP", bytes(4)),
    "in a way that is not understood": with_a_stray_pointer,
    "before the filesystem": lambda program, _: program.ljust(636 << 10, b"\0"),
    "frozen in already": lambda *_: install.frozen_firmware().read_bytes(),
}


@pytest.mark.parametrize(("reason", "change"), DOUBTFUL.items(), ids=DOUBTFUL)
def test_a_doubtful_image_is_refused(reason, change):
    program = change(plain(), Interpreter(rp2.as_image(plain())))
    with pytest.raises(Refused, match=reason):
        frozen(program)


@pytest.mark.parametrize(
    ("source", "architecture", "reason"),
    [
        ("@micropython.viper\ndef f(): pass", "xtensawin", "does not run the machine code"),
        ("@micropython.native\ndef f(): pass", "armv6m", "other than viper"),
        ("x = 1j", "armv6m", "constant of kind 9"),
    ],
)
def test_a_module_that_would_not_run_is_refused(source, architecture, reason):
    code = firmware.compile_module("m.py", source.encode(), architecture)
    with pytest.raises(Refused, match=reason):
        rp2.freeze(plain(), {"m.py": code})
