"""The status page in real Chromium."""

import functools
import http.server
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from tools.kit.processes import free_port

pytestmark = pytest.mark.browser
expect.set_options(timeout=60_000)

MARKUP = "<img src=x onerror=document.title='run'><b>bold"


@pytest.fixture
def page():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser.new_page()
        browser.close()


def test_the_page_follows_the_mesh_and_text_stays_text(page, start, connect, tmp_path):
    web, cable = free_port(), tmp_path / "cable"
    board = start("sim", "--serial", cable, settings='name = "shed"')
    connect(board.port, MARKUP[:40], persistent=True).subscribe("nothing")
    sensor = connect(board.port)
    sensor.publish(f"tank/{MARKUP}", MARKUP, retain=True)
    bridge = start("bridge", "--device", cable, "--web", web)
    complaints, fetched = [], []
    page.on("pageerror", lambda error: complaints.append(error.message))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: fetched.append(request.url))

    page.goto(f"http://127.0.0.1:{web}/")
    expect(page.locator(".link.up")).to_have_count(1)
    expect(page.locator("#topics .leaf")).to_have_text(MARKUP * 2)
    page.locator("#mesh a", has_text="shed").click()
    expect(page.locator("#node-name")).to_have_text("shed")
    expect(page.locator("#backlogs")).to_contain_text(MARKUP[:40])
    expect(page.locator("#charts")).to_contain_text("Heap free")
    expect(page.locator("#charts .line.heap")).to_have_count(1)
    expect(page.locator("#tail-note")).to_have_text("listening")
    sensor.publish("door", MARKUP)
    expect(page.locator("#tail li").first).to_contain_text("door" + MARKUP)
    expect(page.locator("main img")).to_have_count(0)
    assert complaints == []
    assert all(url.startswith(f"http://127.0.0.1:{web}/") for url in fetched)

    board.kill()
    expect(page.locator("#findings")).to_contain_text("downlink 'shed' is down")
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
