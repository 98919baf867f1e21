"""Drives a Trie and a naive matcher with the same seeded operations. Runs on any interpreter."""

import random
import sys

from midge.topics.filters import EITHER, compile_filter, matches
from midge.topics.trie import Trie

LEVELS = ["a", "ab", "abc", "b", "", "$s", "é", "a" * 17]
WILD = ["+", "*", "a*", "ab*", "$*", "a" * 16 + "*"]


def naive_match(text, topic):
    wanted, levels = text.split("/"), topic.split("/")
    if topic.startswith("$") and wanted[0] in ("+", "*", "#", ">"):
        return False
    for index, want in enumerate(wanted):
        if want == "#":
            return True
        if index == len(levels):
            return False
        if want == ">":
            return True
        if want.endswith("*"):
            if not levels[index].startswith(want[:-1]):
                return False
        elif want not in ("+", levels[index]):
            return False
    return len(wanted) == len(levels)


def random_path(choices):
    return "/".join(random.choice(choices) for _ in range(random.randint(1, 4))) or "/"


def random_filter():
    text = random_path(LEVELS + WILD) + random.choice(["", "", "", "/#", "/>"])
    return random.choice([text] * 20 + ["!" + text] * 2 + ["#", ">"])


def check_topic(trie, model, topic):
    options, tags, excepted = {}, {}, set()
    encoded = topic.encode()
    for (compiled, subscriber), (text, option, tag) in model.items():
        found = naive_match(text.lstrip("!"), topic)
        assert matches(compiled, encoded) == (found and text[0] != "!"), (text, topic)
        if found and text[0] == "!":
            excepted.add(subscriber)
        elif found:
            options[subscriber] = options.get(subscriber, 0) | option
            tags.setdefault(subscriber, []).extend([tag] if tag else [])
    count = trie.match(b"/$" + encoded + b"a/", 2, 2 + len(encoded))
    expected = [who << 8 | option for who, option in options.items() if who not in excepted]
    assert sorted(trie.hits[:count]) == sorted(expected), topic
    for subscriber in tags:
        assert sorted(trie.tags(encoded, subscriber)) == sorted(tags[subscriber]), topic


def run(seed, steps):
    random.seed(seed)
    trie, model = Trie(), {}
    trie.set_aside(seed % 3 * 10)
    for step in range(steps):
        subscriber = random.choice([0, 1, 2, 3, 300])
        text = random_filter()
        key = compile_filter(text.encode(), EITHER), subscriber
        growing = step % 200 < 120
        if random.random() < (0.9 if growing else 0.1):
            model[key] = text, random.getrandbits(8), random.choice([0, 7, (1 << 28) - 1])
            trie.add(*key, *model[key][1:])
        elif random.random() < 0.05:
            trie.remove_all(subscriber)
            model = {key: value for key, value in model.items() if key[1] != subscriber}
        else:
            if model and random.random() < 0.9:
                key = random.choice(list(model))
            assert trie.remove(*key) == (model.pop(key, None) is not None)
        assert trie.get(*key) == (model[key][1:] if key in model else None)
        assert trie.count == len(model)
        assert trie.tree.nodes.used <= max(1, 2 * len(model)), "the tree is not compressed"
        assert trie.tree.text.count(b"\xff") == trie.tree.nodes.used - 1, "a label has leaked"
        check_topic(trie, model, random_path(LEVELS))
        if step % 20 == 0:
            expected = [key[:1] + model[key][1:] for key in model if key[1] == subscriber]
            assert sorted(trie.filters(subscriber)) == sorted(expected)
            assert trie.count_of(subscriber) == len(expected)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        print("seed", seed)
        run(seed, 600)
