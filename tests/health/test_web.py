"""The bridge's HTTP side: metrics, the health check, and who is kept out."""

import base64
import http.client
import json
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from midge_host.health.reach import find_cuts
from midge_host.settings.passwords import hash_password
from tools.kit.processes import free_port, run_midge, wait_until


def get(port, path, method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request(method, path, headers={k.replace("_", "-"): headers[k] for k in headers})
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def login(password):
    return {"Authorization": "Basic " + base64.b64encode(f"me:{password}".encode()).decode()}


def metrics(port):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return {
        (sample.name, *(sample.labels[key] for key in sorted(sample.labels))): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_cover_the_mesh_and_the_check_follows_the_upstream(
    start, connect, mosquitto, tmp_path
):
    web, cable = free_port(), tmp_path / "cable"
    board = start("sim", "--serial", cable, settings='name = "shed"')
    with connect(board.port, 'odd"\\', persistent=True) as absent:
        absent.subscribe("a")
    connect(board.port).publish("a", b"1")
    start("bridge", "--device", cable, "--upstream", mosquitto.url, "--web", web)

    wait_until(lambda: ("midge_up", "shed") in metrics(web), "the board's report")
    found = metrics(web)
    assert found["midge_backlog_messages", 'odd"\\', "session", "shed"] == 1
    assert found["midge_link_up", "downlink", "shed", "bridge"] == 1
    assert 0 < found["midge_heap_free_bytes", "shed"] < found["midge_heap_bytes", "shed"]
    wait_until(lambda: get(web, "/healthz") == (200, "well\n"), "good health")
    wait_until(
        lambda: metrics(web)["midge_sent_messages_total", "bridge"] >= 1, "an upstream count"
    )
    mosquitto.kill()
    wait_until(lambda: get(web, "/healthz")[0] == 503, "bad health")
    assert "problem: bridge: upstream " in get(web, "/healthz")[1]


@pytest.mark.parametrize(
    ("links", "silent", "cuts"),
    [
        ({"root": "-a +b", "a": "+c", "c": "+d"}, "", {"a": "a", "c": "a", "d": "a"}),
        ({"root": "+a", "a": "-c", "c": "+d"}, "", {"c": "c", "d": "c"}),
        ({"root": "+a", "a": "+c +d"}, "ac", {"a": "a", "c": "a"}),
        ({"root": "-a +b", "b": "+a"}, "", {}),
    ],
    ids=["dead", "dead further down", "only its reports stop", "moved"],
)
def test_the_fault_lies_with_the_nearest_board_that_does_not_answer(links, silent, cuts):
    def report(name):
        words = links.get(name, "").split()
        rows = [{"name": word[1:], "kind": "D", "up": word[0] == "+"} for word in words]
        return {"name": name, "links": rows, "age": 100 * (name in silent)}

    assert find_cuts([*map(report, ["root", *"abcd"])]) == cuts


def test_a_value_from_before_an_exception_to_the_export_is_doubted(start, connect, tmp_path):
    web, cable = free_port(), tmp_path / "cable"

    def doubts():
        return {
            row["id"]: row["doubt"] for row in json.loads(get(web, "/api/retained")[1])["values"]
        }

    board = start("sim", "--serial", cable, settings='name = "shed"')
    connect(board.port).publish("secret", "1", retain=True)
    start("bridge", "--device", cable, "--web", web)
    wait_until(lambda: doubts() == {"secret": None}, "the copy")
    board.stop()
    wait_until(lambda: doubts() == {"secret": "shed is out of reach"}, "the link to go down")
    time.sleep(3)  # Ages and uptimes are in whole seconds.
    settings = 'name = "shed"\nuplink = { via = [{ type = "console" }], export = ["#", "!secret"] }'
    connect(start("sim", "--serial", cable, settings=settings).port).publish(
        "new", "2", retain=True
    )
    wait_until(lambda: doubts() == {"secret": "shed may no longer export it", "new": None}, "it")


def test_only_this_page_on_this_computer_is_served(start):
    web = free_port()
    bridge = start("bridge", "--web", web)
    assert f"http://127.0.0.1:{web}/" in bridge.output
    assert json.loads(get(web, "/api/state")[1])["nodes"][0]["name"] == "bridge"
    assert get(web, "/", Host=f"localhost:{web}")[0] == 200
    assert get(web, "/api/state", Host=f"rebound.example:{web}")[0] == 403
    assert get(web, "/api/tail", Origin=f"http://127.0.0.1:{free_port()}")[0] == 403
    assert get(web, "/api/retained", Sec_Fetch_Site="same-site")[0] == 403
    assert get(web, "/api/state", "POST")[0] == 405
    assert get(web, "/..%2fserver.py")[0] == 404
    assert get(web, "/api/tail?filter=a/%23/b")[0] == 400
    assert bridge.stop() == 0


def test_a_password_guards_every_path(start):
    web = free_port()
    start("bridge", settings=f'web = {{ port = {web}, password = "sésame" }}')

    def status(path, password):
        return get(web, path, **login(password))[0]

    paths = ["/", "/main.js", "/metrics", "/healthz", "/api/state", "/api/retained", "/api/value"]
    assert {get(web, path)[0] for path in [*paths, "/api/tail"]} == {401}
    assert {status(path, "sésame") for path in paths} == {200}
    started = time.monotonic()
    assert status("/", "wrong") == 401
    assert get(web, "/", Cookie=f"midge-{web}=made.up", **login("sésame"))[0] == 200
    assert time.monotonic() - started >= 1, "the next guess was checked at once"


@pytest.mark.parametrize(
    "settings",
    [
        'web.host = "192.0.2.1"',
        f'users = [{{ name = "a", password = "{hash_password("b")}" }}]',
        'vpns = [{ name = "a" }]',
    ],
    ids=["beyond loopback", "with users", "with VPNs"],
)
def test_a_page_that_would_leak_needs_a_password(tmp_path, settings):
    (tmp_path / "midge.toml").write_text(settings)
    flags = ["--port", free_port(), "--web", free_port(), "--store", tmp_path / "store"]
    result = run_midge("bridge", tmp_path / "midge.toml", *flags)
    assert result.returncode != 0
    assert "password" in result.stderr
