"""What a rule says of a filter must agree with what it says of that filter's topics."""

from itertools import product
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from midge.features.access.rules import Rule, Screen, overlaps
from midge.topics.filters import EITHER, compile_filter, matches
from tools.kit.rig import Rig

NAMES = [b"a", b"ab", b"b", b"", b"$a"]
TOPICS = [b"/".join(t) for n in (1, 2, 3, 4) for t in product(NAMES, repeat=n) if t != (b"",)]
filters = st.builds(
    lambda levels, tail: compile_filter(b"/".join(levels) + tail or b"#", EITHER),
    st.lists(st.sampled_from([*NAMES, b"+", b"a*", b"ab*"]), min_size=1, max_size=3),
    st.sampled_from([b"", b"/#", b"/>"]),
)


@given(filters, filters)
def test_filters_overlap_if_a_topic_matches_both(one, other):
    assert overlaps(one, other) == any(matches(one, t) and matches(other, t) for t in TOPICS)


@given(filters, filters, filters)
def test_a_rule_grants_nothing_whole_that_it_would_screen(allowed, denied, wanted):
    rule = Rule((allowed, b"\xfe" + denied))
    passes = [rule.matches(topic) for topic in TOPICS if matches(wanted, topic)]
    assert all(passes) or not rule.permits(wanted, True)
    assert not any(passes) or rule.permits(wanted, False)


@settings(max_examples=25, deadline=None)
@given(st.lists(filters, max_size=2), st.lists(filters, max_size=1), st.booleans())
def test_the_screen_passes_what_the_rule_matches(allowed, denied, has_everything):
    router = Rig().broker.node.router
    listed = [*allowed, *[b"\xfe" + compiled for compiled in denied], *[b"\xfd"] * has_everything]
    rule = Screen(router).add(router, tuple(listed))
    publisher = SimpleNamespace(user=SimpleNamespace(writes=rule))
    for topic in [*TOPICS, b"$", b"$/", b"$/a"]:
        assert (router.match(topic, publisher) >= 0) == rule.matches(topic), topic
