"""Deploys over Wi-Fi to a frozen Pico W that has the settings of `midge init`."""

import re

import pytest

from midge_host.common.paths import FIRMWARE
from tests.pico_w.site import PATIENCE, Site, initialise, installed_image
from tools.kit.processes import Midge, Node
from tools.pico.network import HOST

pytestmark = [pytest.mark.pico_w, pytest.mark.timeout(1800)]

APP = f"TABLE = {'x' * 3000!r}\ndef setup(broker):\n    print('table of', len(TABLE))\n"


def test_an_application_and_a_key_arrive_and_a_wrong_address_is_rolled_back(
    keep, tmp_path, monkeypatch
):
    file, passwords = initialise(tmp_path, "--uplink", HOST)
    file.write_text(file.read_text() + '[store]\nsize = "128k"\n')
    main, bridge_file = (FIRMWARE / "main.py").read_text(), tmp_path / "bridge.toml"
    site = keep(Site(installed_image(file, True, main), passwords))
    bridge = site.enter_context(Node("bridge", tmp_path / "pc", settings=bridge_file))
    bridge.wait_for("boat is connected", PATIENCE)
    monkeypatch.setenv("MIDGE_PASSWORD", (tmp_path / "bridge.passwords").read_text().split()[1])

    def midge(*arguments):
        place = "--port", bridge.port, "--node", "boat", "--user", "admin", "--timeout", 60
        with Midge(*arguments, *place) as command:
            command.wait(900)
            return command.output

    assert "midge: joined 'quay'" in midge("logs")
    old_key = re.search(r'key = "(\w+)"', file.read_text())[1]
    for each in (file, bridge_file):
        each.write_text(each.read_text().replace(old_key, "a second key, long enough"))
    bridge.power_cycle()
    bridge.wait_for("boat is connected", PATIENCE)
    (tmp_path / "app.py").write_text(APP)
    report = midge("deploy", file, "--app", tmp_path / "app.py")
    assert "boat has kept the change" in report and "no longer accepts the old key" in report

    file.write_text(file.read_text().replace(f'"{HOST}"', '"192.0.2.99"'))
    assert "did not regain its link" in midge("deploy", file, "--patience", 20)
    assert "table of 3000" in midge("logs")
