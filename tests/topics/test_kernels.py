import subprocess
import sys
from itertools import zip_longest

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from midge import kernels
from midge.mqtt import runs
from midge.topics import outlines
from midge.topics.filters import EITHER, compile_filter, matches
from tools.kit.processes import run_micropython

EDGES = bytes.fromhex("00 23 2b 2f 41 7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 ed ef f0 f4 f5 ff")
TEXTS = """
def texts(edges):
    for a in edges:
        for b in edges:
            for tail in (b"", b"/", b"\\x80", b"\\xbf", b"\\x80\\x80", b"\\xbf\\xbf", b"\\x80A"):
                yield bytes((a, b)) + tail
"""


def expected_check(text):
    try:
        text.decode()
    except UnicodeDecodeError:
        return -1
    return -1 if 0 in text else text.count(b"/") << 1 | (b"+" in text or b"#" in text)


def test_check_text_agrees_with_cpythons_decoder_in_python_and_in_viper():
    scope = {}
    exec(TEXTS, scope)
    texts = list(scope["texts"](EDGES))
    expected = [expected_check(text) for text in texts]
    # A continuation byte just past the range must not complete a character.
    assert [kernels.check_text(text + b"\x80", 0, len(text)) for text in texts] == expected
    script = f"""{TEXTS}
from midge.kernels import check_text
for text in texts({EDGES!r}):
    print(check_text(text + b"\\x80", 0, len(text)))
"""
    assert list(map(int, run_micropython(script).split())) == expected


def test_a_range_outside_its_buffer_raises_in_viper():
    output = run_micropython("""
        from midge.kernels import check_text, copy
        from midge.topics.trie import Trie

        four = bytearray(4)
        for call, *arguments in [
            (check_text, four, -1, 2), (check_text, four, 0, 5),
            (Trie().match, four, -1, 2), (Trie().match, four, 0, 5), (Trie().match, four, 3, 2),
            (copy, four, 1, four, 0, 4), (copy, four, -1, four, 0, 1),
            (copy, four, 0, four, 2, 5), (copy, four, 0, four, -1, 1),
        ]:
            try:
                print(call(*arguments))
            except IndexError:
                print("refused")
    """)
    assert output.split() == ["refused"] * 9


@pytest.mark.parametrize("architecture", ["xtensawin", "rv32imc", "armv6m", "armv7emsp", "x64"])
@pytest.mark.parametrize("module", [kernels, runs])
def test_kernels_compile_for(architecture, module, tmp_path):
    command = [sys.executable, "-m", "mpy_cross", f"-march={architecture}", module.__file__]
    subprocess.run([*command, "-o", tmp_path / "kernels.mpy"], check=True)
    assert (tmp_path / "kernels.mpy").stat().st_size


_LEVELS = st.lists(st.sampled_from(["a", "b", "ab", "", "ü"]), min_size=1, max_size=6)


@given(_LEVELS, _LEVELS, st.lists(st.sampled_from(["+", "a*", "", "#", ">"]), max_size=6))
def test_an_outline_never_hides_a_match(topic, levels, marks):
    levels = [mark or level for level, mark in zip_longest(levels, marks[: len(levels)])]
    last = next((at for at, level in enumerate(levels) if level in ("#", ">")), len(levels))
    text, topic = "/".join(levels[: last + 1]).encode(), "/".join(topic).encode()
    assume(text and topic)
    compiled, ours, wanted = compile_filter(text, EITHER), bytearray(8), bytearray(4)
    outlines.draw(ours, 1, topic)
    outlines.draw(wanted, 0, compiled)
    assert outlines.next_fit(ours, 1, wanted) == 1 or not matches(compiled, topic)


def test_a_narrow_filter_fits_few_outlines():
    ours, wanted = bytearray(4000), bytearray(4)
    for number in range(1000):
        outlines.draw(ours, number, b"site/room%d/sensor%d/value" % divmod(number, 10))
    outlines.draw(wanted, 0, compile_filter(b"site/room7/#", EITHER))
    fits = {outlines.next_fit(ours, place, wanted) for place in range(1000)} - {-1}
    assert set(range(70, 80)) <= fits and len(fits) <= 30
