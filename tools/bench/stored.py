"""The commands that handle a board's stored messages, at a usual size and at ten times that."""

import json
import random
import re
import tarfile
from collections.abc import Iterator
from contextlib import closing

from midge_host.sim import runtimes
from tools.bench import ROOT, Figure
from tools.bench.breadth import scattered_topics
from tools.bench.farm import Farm, at_both_sizes
from tools.bench.site import publish_all, receive_all
from tools.kit.processes import Mosquitto, Process, free_port, wait_until
from tools.kit.sockets import RawClient

_RELEASED = """
import json, sys
from midge.launch import open_broker, serve
serve(open_broker(json.loads(sys.argv[1])), "no application")
"""


def readings(count: int) -> list[tuple[bytes, bytes]]:
    chance, topics = random.Random(count), scattered_topics(7)
    forms = b"%.1f", b'{"level": %.2f}'
    return [(chance.choice(topics), chance.choice(forms) % chance.gauss()) for _ in range(count)]


def fill(farm: Farm, name: str, count: int) -> None:
    with farm.client(name) as client:
        publish_all(client, readings(count))


def collect(farm: Farm, scale: int) -> None:
    count, cable = 1000 * scale, farm.folder / "cable"
    farm.add("logger")
    farm.start("logger")
    fill(farm, "logger", count)
    farm.stop("logger")
    for job, *words in (
        ("store list", "list"),
        ("store check", "check"),
        ("store export", "export", "--out=plain.csv"),
        ("store export --ended --chart", "export", "--out=a.csv", "--ended=now", "--chart=b.csv"),
    ):
        with farm.timing(f"{job}, of 10,000"):
            assert str(count) in farm.midge("store", *words, "logger")
    farm.start("logger", "--serial", cable)
    with farm.timing("pull 10,000 by cable"):
        farm.midge("pull", "--device", cable, "--store=laptop", "--out=c.csv", "--chart=d.csv")
    assert (farm.folder / "c.csv").read_text().count("site/") == count


def replace_board(farm: Farm, scale: int) -> None:
    count, cable = 1000 * scale, farm.folder / "cable"
    farm.add("north")
    farm.start("bridge")
    farm.start("north", "--serial", cable)
    with farm.client("north", "absent", persistent=True) as absent:
        absent.subscribe(b"site/#", 1)
    fill(farm, "north", count)
    farm.wait_for_reports()
    for way, flags, node in (
        ("by cable", ("--device", cable), ""),
        ("by TCP", (), "north"),
        ("through the bridge", ("--node", "north"), "bridge"),
    ):
        with farm.timing(f"backup of 10,000, {way}"):
            assert f"{count:,}" in farm.midge("backup", "north.midge", *flags, at=node)
    farm.stop("north")
    farm.start("north", store="spare")
    farm.wait_until_linked("north")
    with farm.timing("restore of 10,000, through the bridge"):
        assert f"{count:,}" in farm.midge("restore", "north.midge", "--node", "north", at="bridge")


def requeue(farm: Farm, scale: int) -> None:
    count = 200 * scale
    farm.add("north")["queues"] = [{"name": "jobs", "filters": ["site/#"], "ttl": 1}]
    farm.start("north")
    fill(farm, "north", count)

    def have_died() -> bool:
        return bool(re.search(rf"dead\b.* {count} ", farm.midge("queue", "list", at="north")))

    wait_until(have_died, "the dead letters")
    with farm.timing("queue requeue, of 2,000"):
        assert f"requeued {count} " in farm.midge("queue", "requeue", at="north")


def drain(farm: Farm, scale: int) -> None:
    """There is no limit on the rate, which would hide the cost."""
    count, upstream = 1000 * scale, farm.enter_context(Mosquitto(farm.folder / "upstream"))
    places = {topic.rpartition(b"/")[0].decode() for topic, _ in readings(count)}
    rules = [{"local": f"{place}/", "remote": f"up/{n}/"} for n, place in enumerate(places)]
    settings = farm.add("north")
    del settings["uplink"]
    settings["upstreams"] = [{"url": upstream.url, "drain_rate": 0, "rewrite": rules}]
    upstream.stop()
    farm.start("north")
    fill(farm, "north", count)
    farm.stop("north")
    upstream.start()
    with closing(RawClient(upstream.port)) as subscriber:
        subscriber.subscribe(b"up/#", 1)
        with farm.timing("start, and drain 10,000 upstream under other names"):
            farm.start("north")
            receive_all(subscriber, count)


def upgrade(farm: Farm, scale: int) -> None:
    count, port = 200 * scale, free_port()
    with tarfile.open(ROOT / "tests/fleet/released.tar.xz") as archive:
        archive.extractall(farm.folder / "released", filter="data")
    settings = {
        "listeners": [{"host": "127.0.0.1", "port": port}],
        "uplink": farm.add("north")["uplink"] | {"via": []},
        "store": {"path": str(farm.folder / "north"), "size": 512 << 10},
    }
    command = runtimes.micropython(), "-X", "heapsize=4M", "-c", _RELEASED, json.dumps(settings)
    with Process(*command, env={"MICROPYPATH": str(farm.folder / "released")}) as released:
        released.wait_for("ready")
        with RawClient(port) as client:
            publish_all(client, readings(count))
    for job in "first start on a format 1 store of 2,000", "the start after that":
        with farm.timing(job):
            farm.start("north")
        farm.stop("north")
    assert f"{count} messages" in farm.midge("store", "check", "north")


def measure() -> Iterator[Figure]:
    for jobs in collect, replace_board, requeue, drain, upgrade:
        yield from at_both_sizes(jobs)
