from pathlib import Path

import pytest

from midge.topics.filters import EITHER, MQTT, SMF, compile_filter, filter_text, is_exact
from midge.topics.trie import Trie
from tests.topics import model
from tools.kit.processes import run_micropython

HERE = Path(__file__).parent
DIALECTS = {"mqtt": MQTT, "smf": SMF, "either": EITHER}
CASES = [line for line in (HERE / "cases.txt").read_text().splitlines() if line[:1] not in "#"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(case.split())[:40])
def test_documented_cases(case):
    dialect, *words = case.split()
    trie, expected = Trie(), None
    for word in map(str.encode, words):
        if word in (b"=", b"x"):
            expected = int(word == b"=")
        elif expected is None:
            trie.add(compile_filter(word, DIALECTS[dialect]), 1, 0)
        else:
            assert trie.match(word, 0, len(word)) == expected, word


@pytest.mark.parametrize("dialect", [MQTT, EITHER])
@pytest.mark.parametrize(
    "text", [b"", b"sport/tennis#", b"sport/#/ranking", b"sport+", b"a\0", b"a\xfc", b"\xc0\x80"]
)
def test_bad_filters_are_refused(text, dialect):
    with pytest.raises(ValueError, match=r"filter|level"):
        compile_filter(text, dialect)


@pytest.mark.parametrize(
    ("text", "stored", "shown"),
    [
        (b"a/b", b"a/b", b"a/b"),
        (b"+/b*/#", b"\xfc/b\xfc/\xfd", b"+/b*/#"),
        (b"!*/>", b"\xfe\xfc/\xfc/\xfd", b"!+/+/#"),
        (b"a!*", b"a!\xfc", b"a!*"),
    ],
)
def test_the_stored_form_never_changes(text, stored, shown):
    assert compile_filter(text, EITHER) == stored
    assert filter_text(stored) == shown
    assert is_exact(stored) == (text == stored)


@pytest.mark.parametrize("seed", range(5))
def test_agrees_with_a_naive_matcher(seed):
    model.run(seed, 600)


def test_agrees_with_a_naive_matcher_in_viper():
    assert "seed 4" in run_micropython(HERE / "model.py", 5)


def test_a_topic_that_matches_thousands_of_filters_finds_them_all():
    trie = Trie()
    for bits in range(2048):
        levels = [b"+" if bits >> place & 1 else b"a" for place in range(11)]
        trie.add(compile_filter(b"/".join(levels), MQTT), bits, 0)
    assert trie.match(b"/".join([b"a"] * 11), 0, 21) == 2048


def test_matching_allocates_nothing_and_unsubscribing_gives_the_memory_back():
    output = run_micropython("""
        import gc, micropython
        from midge.topics.trie import Trie

        def used():
            gc.collect()
            return gc.mem_alloc()

        def main():
            trie = Trie()
            trie.add(b"site/\\xfc/level", 1, 0)
            before = used()
            for number in range(3000):
                trie.add(b"site/%d/level" % number, 2, 0)
            full = used()
            micropython.heap_lock()
            hits = trie.match(b"site/77/level", 0, 13)
            micropython.heap_unlock()
            for number in range(3000):
                trie.remove(b"site/%d/level" % number, 2)
            print(hits, full - before, used() - before)

        main()
    """)
    hits, full, left = map(int, output.split())
    assert hits == 2
    assert left < 2000 < full // 50


def test_churn_within_the_room_set_aside_grows_no_array():
    trie = Trie()
    trie.set_aside(200)

    def sizes():
        tree = trie.tree
        return list(map(len, (tree.nodes.words, tree.buckets, tree.text, trie.cells.words)))

    before = sizes()
    for number in range(5000):
        if number >= 200:
            assert trie.remove(b"home/room%d/lamp%d/set" % (number % 10, number - 200), number % 8)
        trie.add(b"home/room%d/lamp%d/set" % (number % 10, number), number % 8, 0)
    assert sizes() == before


def test_a_level_with_more_children_than_a_word_can_add_up_stays_sound():
    trie, filters = Trie(), [b"site/%d" % number for number in range(30_000)]
    for compiled in filters:
        trie.add(compiled, 1, 0)
    assert trie.tree.nodes.words[trie.tree.find(b"site/") + 4] == 0x3FFFFFFF
    trie._shrink = lambda: None  # which would start again with a new tree
    for compiled in filters[:-1]:
        assert trie.remove(compiled, 1)
    assert [trie.match(topic, 0, len(topic)) for topic in filters[-2:]] == [0, 1]


def test_newest_first_misses_no_filter_that_stays():
    trie, filters, seen = Trie(), [b"a/%d" % number for number in range(200)], set()
    for compiled in filters:
        trie.add(compiled, 1, 0, 0)
    for compiled in trie.newest_first(1):
        seen.add(compiled)
        if len(filters) > 50:
            trie.remove(filters.pop(len(seen) * 7 % len(filters)), 1)
    assert seen >= set(filters)
