"""What the owner of a fleet waits for, at a usual size and at ten times that."""

import random
from collections.abc import Iterator
from zlib import crc32

from tools.bench import Figure
from tools.bench.breadth import scattered_topics
from tools.bench.farm import Farm, at_both_sizes
from tools.bench.site import publish_all


def write_application(farm: Farm, modules: int) -> None:
    """Each module has 2 kB. All are copied, but none is loaded, so that any size fits the heap."""
    names = [f"part{number}" for number in range(modules)]
    for name in names:
        (farm.folder / f"{name}.py").write_text(f"TABLE = {random.randbytes(2000)!r}\n")
    lines = f"def later():\n    import {', '.join(names)}", "def setup(broker):\n    print('hello')"
    (farm.folder / "app.py").write_text("\n".join(lines))


def change_boards(farm: Farm, scale: int) -> None:
    farm.add("near")
    farm.add("far", "near")
    for name in farm.settings:
        farm.start(name)
    farm.wait_for_reports()
    write_application(farm, 2 * scale)
    for name, way in ("near", "one hop"), ("far", "two hops"):
        for job, words, expected in (
            ("deploy 40 kB", ("deploy", "--app", "app.py"), "has kept the change"),
            ("deploy it again", ("deploy", "--app", "app.py"), "is up to date"),
            ("logs", ("logs",), "hello"),
            ("restart", ("restart",), "has restarted"),
        ):
            with farm.timing(f"{job}, {way}"):
                assert expected in farm.midge(*words, "--node", name, at="bridge")
        farm.wait_until_linked("far")


def watch_boards(farm: Farm, scale: int) -> None:
    names = [f"bed-{number}" for number in range(2 * scale)]
    for name in names:
        farm.add(name)
    for name in farm.settings:
        farm.start(name)
    farm.wait_for_reports()
    with farm.timing("status, of 20 boards"):
        assert names[-1] in farm.midge("status", at="bridge")
    for path in "api/state", "metrics":
        with farm.timing(f"/{path}, of 20 boards"):
            assert names[-1].encode() in farm.page(path)

    write_application(farm, 2)
    nodes = [f"--node={name}" for name in names]
    with farm.timing("deploy to 20 boards"):
        farm.midge("deploy", "--app", "app.py", *nodes, at="bridge")
    with farm.timing("restart 20 boards"):
        farm.midge("restart", *nodes, at="bridge")


def browse_topics(farm: Farm, scale: int) -> None:
    farm.start("bridge")
    values = [(topic, b"%d" % crc32(topic)) for topic in scattered_topics(1000 * scale)]
    with farm.client("bridge") as client:
        publish_all(client, values, retain=True)
    for job, search in ("list", ""), ("search", "123"):
        with farm.timing(f"/api/retained, {job} 10,000 topics"):
            assert b'"total": %d' % len(values) in farm.page(f"api/retained?search={search}")


def measure() -> Iterator[Figure]:
    for jobs in change_boards, watch_boards, browse_topics:
        yield from at_both_sizes(jobs)
