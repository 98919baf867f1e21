"""The status page in real Chromium."""

import functools
import http.server
import json
import shutil
import threading
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.health.test_web import get, login, metrics
from tools.kit.processes import free_port, wait_until

pytestmark = pytest.mark.browser
expect.set_options(timeout=60_000)

MARKUP = "<img src=x onerror=document.title='run'><b>bold"
FIRST, SECOND = "greenhouse-north-bed-01", "greenhouse-north-bed-02"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error.message))
    yield page
    page.close()
    assert errors == []


@pytest.fixture
def site(page, start, connect):
    """A bridge with its page open. retain(topic, payload) publishes there."""
    web = free_port()
    client = connect(start("bridge", "--web", web).port)
    page.goto(f"http://127.0.0.1:{web}/")
    expect(page.locator("#tail-note")).to_have_text("listening")
    return SimpleNamespace(web=web, retain=functools.partial(client.publish, retain=True))


@pytest.fixture
def fleet(page, start, mosquitto):
    """Two boards on a bridge, and "gate" behind the first. The second exports only "air/#"."""
    web, hub, relay, key = free_port(), free_port(), free_port(), "k" * 16

    def board(name, port, export="#", **more):
        via = [{"type": "udp", "host": "127.0.0.1", "port": port, "key": key + name}]
        uplink = {"via": via, "export": [export]}
        return start("sim", store=name, settings={"name": name, "uplink": uplink, **more})

    def children(port, *names):
        keys = {name: key + name for name in names}
        return [{"type": "udp", "host": "127.0.0.1", "port": port, "keys": keys}]

    upstreams = [{"name": "home", "url": mosquitto.url}]
    settings = {"downlinks": children(hub, FIRST, SECOND), "upstreams": upstreams}
    bridge = start("bridge", "--web", web, settings=settings)
    first = board(FIRST, hub, downlinks=children(relay, "gate"))
    second, gate = board(SECOND, hub, "air/#"), board("gate", relay, "gate/#")
    page.goto(f"http://127.0.0.1:{web}/")
    expect(page.locator("#mesh a.well")).to_have_count(4)
    return SimpleNamespace(web=web, bridge=bridge, first=first, second=second, gate=gate)


def box(page, name):
    return page.locator("#mesh .box", has=page.get_by_text(name, exact=True))


def value(page, topic):
    return page.locator(f'#topics [data-topic="{topic}"]')


def listen_to(page, topic_filter):
    page.locator("#filter").fill(topic_filter)
    page.locator("#filter").press("Enter")


def await_redraw(page):
    with page.expect_response("**/api/state?*"):
        pass
    page.wait_for_timeout(100)


def test_the_page_follows_the_mesh_and_text_stays_text(page, start, connect, tmp_path):
    web, cable = free_port(), tmp_path / "cable"
    board = start("sim", "--serial", cable, settings='name = "shed"')
    connect(board.port, MARKUP[:40], persistent=True).subscribe("nothing")
    sensor = connect(board.port)
    sensor.publish(f"tank/{MARKUP}", MARKUP, retain=True)
    bridge = start("bridge", "--device", cable, "--web", web)
    complaints, fetched = [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: fetched.append(request.url))

    page.goto(f"http://127.0.0.1:{web}/")
    expect(page.locator(".link.up")).to_have_count(1)
    expect(page.locator("#topics .leaf")).to_have_text(MARKUP * 2)
    page.locator("#mesh a", has_text="shed").click()
    expect(page.locator("#node-name")).to_have_text("shed")
    expect(page.locator("#backlogs")).to_contain_text(MARKUP[:40])
    expect(page.locator("#charts")).to_contain_text("Heap free")
    expect(page.locator("#tail-note")).to_have_text("listening")
    sensor.publish("door", MARKUP)
    expect(page.locator("#tail li").first).to_contain_text("door" + MARKUP)
    expect(page.locator("main img")).to_have_count(0)
    assert complaints == []
    assert all(url.startswith(f"http://127.0.0.1:{web}/") for url in fetched)

    board.kill()
    expect(page.locator("#findings")).to_contain_text("shed: its link to 'bridge' is down")
    expect(page.locator(".link.up")).to_have_count(0)
    assert bridge.stop() == 0
    expect(page.locator("#verdict")).to_have_text("The bridge does not answer")


def test_another_page_can_neither_read_nor_frame_it(page, start, keep, tmp_path):
    web = free_port()
    start("bridge", "--web", web)
    address = f"http://127.0.0.1:{web}/"
    (tmp_path / "index.html").write_text(
        f'<iframe src="{address}"></iframe><a href="{address}">go</a>'
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    other = keep(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
    threading.Thread(target=other.serve_forever, daemon=True).start()
    try:
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        attempt = "([url, mode]) => fetch(url, {mode}).then(() => 'read', () => 'refused')"
        assert page.evaluate(attempt, [page.url, "cors"]) == "read"
        for mode in ("cors", "no-cors"):
            assert page.evaluate(attempt, [address + "api/state", mode]) == "refused"
        assert page.frames[1].locator("#verdict").count() == 0
        page.get_by_text("go").click()
        expect(page.locator("#node-name")).to_have_text("bridge")
    finally:
        other.shutdown()


def test_long_payloads_unfold_and_ordinary_characters_stay_text(page, site):
    ordinary = "👩\u200d👩\u200d👧 21\u00a0°C 1\u202f000"
    readings = {"readings": list(range(200)), "serial": 2**70, "note": MARKUP}
    payloads = {
        "json": (json.dumps(readings), json.dumps(readings, indent=2)),
        "lines": ("one\ntwo\x1b[0m\u202e", "one\ntwo\\x1b[0m\\u202e"),
        "large": ("é" * 30_000 + "end",) * 2,
    }
    site.retain("huge", "x" + "é" * 100_000 + "end")
    site.retain("short", ordinary + "\u202e\x07")
    for topic, (payload, _) in payloads.items():
        site.retain(topic, payload)
    for topic, (_, shown) in payloads.items():
        for line in value(page, topic), page.locator("#tail li", has_text=f"{topic}{shown[:1]}"):
            line.locator("summary").click()
            expect(line.locator("pre")).to_contain_text(shown[-3:])
            assert line.locator("pre").inner_text() == shown
    value(page, "huge").locator("summary").click()
    expect(value(page, "huge").locator("pre")).to_contain_text("éend")
    expect(page.locator("#tail li", has_text="huge")).to_contain_text("é … and 134,468 more bytes")
    assert value(page, "short").text_content() == "short" + ordinary + "\\u202e\\x07"
    expect(page.locator("main img")).to_have_count(0)


def test_search_and_counts_cover_more_topics_than_are_listed(page, site):
    for number in range(2050):
        site.retain(f"bed/{number}/soil", "dry" if number == 999 else "wet", qos=0)
    site.retain("tank/level", "73")
    expect(page.locator("#topics-note")).to_have_text("2,051, the first 2,000 shown")
    expect(page.locator("#topics summary").first).to_have_text("bed2,050")
    for search, topic in (
        ("TANK", "tank/level"),
        ("soil dry", "bed/999/soil"),
        ("+/7/#", "bed/7/soil"),
    ):
        page.locator("#search").fill(search)
        expect(value(page, topic)).to_be_visible()
        expect(page.locator("#topics-note")).to_have_text("1 of 2,051")


def test_a_redraw_keeps_focus_selection_folds_and_clicks(page, site):
    for topic in "air/celsius", "air/humidity", "soil/north":
        site.retain(topic, "10")
    site.retain("log", "a long line " * 20)
    soil = page.locator('#topics [data-key="soil"]')
    soil.locator("summary").click()
    page.locator("#tail summary").click()
    value(page, "air/celsius").locator(".value").select_text()
    soil.locator("summary").focus()
    for number in range(250):
        site.retain("air/celsius", str(number))
    site.retain("air/above", "1")
    site.retain("air/humidity", "64")
    expect(value(page, "air/humidity")).to_contain_text("64")
    assert page.evaluate("getSelection().toString()") == "10"
    expect(page.locator("#held")).to_be_visible()
    expect(soil.locator("summary")).to_be_focused()
    expect(value(page, "soil/north")).to_be_hidden()
    expect(page.locator("#tail [open]")).to_have_count(1)

    box(page, "bridge").hover()
    page.mouse.down()
    await_redraw(page)
    page.mouse.up()
    expect(page).to_have_url(f"http://127.0.0.1:{site.web}/#bridge")
    page.evaluate("getSelection().empty()")
    expect(value(page, "air/celsius")).to_contain_text("249")
    expect(page.locator("#held")).to_be_hidden()


def test_live_names_the_true_cause_and_recovers(page, site):
    note = page.locator("#tail-note")
    listen_to(page, "a/#/b")
    expect(note).to_contain_text("The filter is not valid: + and # must fill a level")
    page.route("**/api/*", lambda route: route.fulfill(status=502, content_type="text/html"))
    listen_to(page, "a/#")
    expect(note).to_have_text("Bad Gateway (HTTP 502)")
    expect(page.locator("#trouble")).to_contain_text("Bad Gateway (HTTP 502)")
    page.unroute("**/api/*")
    expect(note).to_have_text("listening")
    expect(page.locator("#verdict")).to_have_text("All is well")
    site.retain("a/b", "back")
    expect(page.locator("#tail li")).to_contain_text("a/bback")


def test_wrong_passwords_from_the_same_address_leave_an_open_page_alone(page, start):
    web, statuses, guesses, done = free_port(), [], [], threading.Event()
    start("bridge", settings={"web": {"port": web, "password": "sesame"}})
    page.goto(f"http://me:sesame@127.0.0.1:{web}/")
    expect(page.locator("#verdict")).to_have_text("All is well")
    page.on("response", lambda response: statuses.append(response.status))

    def guess():
        while not done.is_set():
            guesses.append(get(web, "/", **login("wrong"))[0])

    guessers = [threading.Thread(target=guess) for _ in range(5)]
    for guesser in guessers:
        guesser.start()
    try:
        wait_until(lambda: 429 in guesses, "the guessers to be refused")
        listen_to(page, "a")
        await_redraw(page)
    finally:
        done.set()
        for guesser in guessers:
            guesser.join()
    assert set(statuses) == {200}
    expect(page.locator("#tail-note")).to_have_text("listening")


def test_a_fleet_fits_a_phone_and_shows_what_is_current(page, fleet, connect):
    page.set_viewport_size({"width": 390, "height": 800})
    second, gate = connect(fleet.second.port), connect(fleet.gate.port)
    listen_to(page, "none")
    second.publish("air/celsius", "21", retain=True)
    gate.publish("gate/latch", "x" * 300, retain=True)
    expect(value(page, "gate/latch")).to_contain_text("out of date: gate may not export it")
    expect(value(page, "air/celsius")).to_have_text("celsius21")

    connect(fleet.second.port, "valve").subscribe("v")
    connect(fleet.bridge.port).publish("v", "shut", retain=True)
    expect(value(page, "v")).to_contain_text(f"{SECOND} may not export it")
    listen_to(page, "#")
    expect(page.locator("#topics .doubted")).to_have_count(0)

    for end in "01", "02":
        connect(fleet.bridge.port, "irrigation" * 8 + end, persistent=True).subscribe("w")
        expect(page.locator("#backlogs")).to_contain_text(f"irrigation{end}")
    for name in FIRST, SECOND, "gate", "home":
        expect(box(page, name)).to_be_visible()
    expect(page.locator("#backlogs progress")).not_to_have_count(0)
    sticking_out = """[...document.querySelectorAll("body *")].filter((element) =>
        element.getBoundingClientRect().right > innerWidth
        || (element.matches("#mesh, .scroll, .box") && element.scrollWidth > element.clientWidth)
    ).map((element) => element.outerHTML.slice(0, 60))"""
    assert page.evaluate(sticking_out) == []
    for _ in range(50):
        second.publish("air/humidity", "64")
    expect(page.locator("figcaption .sent")).not_to_have_text("0.0 out")
    expect(page.locator("#charts .line.sent")).to_have_count(1)
    assert metrics(fleet.web)["midge_sent_messages_total", "bridge"] >= 50


def test_a_dead_board_is_blamed_and_those_behind_it_are_out_of_reach(page, fleet, connect):
    connect(fleet.gate.port).publish("gate/latch", "shut", retain=True)
    expect(value(page, "gate/latch")).to_have_text("latchshut")
    fleet.first.kill()
    expect(box(page, FIRST)).to_have_class("box warning")
    for name, state in ("gate", "unreached"), ("bridge", "well"), (SECOND, "well"):
        assert box(page, name).get_attribute("class") == f"box {state}"
    expect(page.locator("#findings li b")).to_have_text([FIRST])
    expect(page.locator("#findings")).to_contain_text("out of reach behind it: 'gate'")
    expect(page.locator("#events")).to_contain_text(f"'{FIRST}' stopped answering")
    expect(value(page, "gate/latch")).to_contain_text("out of date: gate is out of reach")
    found = metrics(fleet.web)
    assert [found["midge_up", name] for name in (FIRST, "gate", SECOND)] == [0, 0, 1]
    box(page, "gate").click()
    expect(page.locator("#node-about")).to_contain_text("Out of reach")
    expect(page.locator("#events")).to_contain_text(f"'gate' is out of reach behind '{FIRST}'")

    fleet.first.start()
    expect(page.locator("#events")).to_contain_text("'gate' is back")
    expect(page.locator("#mesh a.well")).to_have_count(4)
