"""The bridge's HTTP side: metrics, the health check, and who is kept out."""

import base64
import http.client
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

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
    mosquitto.kill()
    wait_until(lambda: get(web, "/healthz")[0] == 503, "bad health")
    assert "problem: bridge: upstream " in get(web, "/healthz")[1]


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
        login = base64.b64encode(f"me:{password}".encode()).decode()
        return get(web, path, Authorization=f"Basic {login}")[0]

    paths = ["/", "/main.js", "/metrics", "/healthz", "/api/state", "/api/retained"]
    assert {get(web, path)[0] for path in [*paths, "/api/tail"]} == {401}
    assert {status(path, "sésame") for path in paths} == {200}
    assert status("/", "wrong") == 401
    wait_until(lambda: status("/", "sésame") == 200, "the pause to end")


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
