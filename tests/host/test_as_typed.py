"""Files as users really save and type them, in the folders that they really have."""

import pytest

from midge_host.build.application import compile_application
from midge_host.common.errors import CommandError
from midge_host.settings.load import load_settings

APP = 'import helper\n\ndef setup(broker):\n    print("kühl")\n'


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
    ],
)
def test_an_application_reads_like_a_clean_one(tmp_path, save):
    def compiled(encode):
        (tmp_path / "app.py").write_bytes(encode(APP))
        (tmp_path / "helper.py").write_bytes(encode("LIMIT = 3\n"))
        return compile_application(tmp_path / "app.py", "armv6m")

    assert compiled(save) == compiled(str.encode)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (APP.encode("utf-16"), "app.py: not UTF-8"),
        (APP.encode("cp1252"), "app.py: not UTF-8"),
        (APP.replace('"kühl"', "“kühl”").encode(), "line 4: “ is a curly quote"),
        (APP.replace("    ", "\xa0" * 4).encode(), "line 4: there is an invisible no-break"),
        (APP.replace(":", "").encode(), "line 3: expected ':'"),
    ],
)
def test_a_mistake_in_an_application_is_named(tmp_path, source, cause):
    (tmp_path / "app.py").write_bytes(source)
    with pytest.raises(CommandError, match=cause):
        compile_application(tmp_path / "app.py", "armv6m")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("name = “secret”", "curly quote"),
        ("name = \u2018secret\u2019", "curly quote"),
        ('name = "secret”', "curly quote"),
        ('name\xa0= "secret"', "no-break space"),
        ('name = \u200b"secret"', "zero width space"),
        ("watchdog = \u22121", "plain minus"),
        ("health = False", "small letters"),
        ("health = yes", "true or false"),
        ("name = None", "remove the line"),
        ("name = secret", "in quotes"),
        ("size = 512k", "in quotes"),
        ('path = "C:\\secret"', "single quotes"),
        ('name: "secret"', "colon"),
        ("// secret", "comment"),
        ('name = "secret', "closing quote"),
        ('board = "pico"', "already given"),
    ],
)
@pytest.mark.parametrize("ending", ["", "\r\n"])
def test_a_slip_in_the_settings_is_named(tmp_path, line, cause, ending):
    (tmp_path / "midge.toml").write_bytes(f'board = "pico" # “ours”\n{line}{ending}'.encode())
    with pytest.raises(CommandError, match=f"line 2: .*{cause}") as raised:
        load_settings(tmp_path / "midge.toml")
    assert "secret" not in raised.value.message


def test_the_simulator_ignores_the_users_folders_and_the_radio(midge_board, tmp_path, monkeypatch):
    for name in ("midge", "simulator", "json"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path)
    wifi = {"ssid": "home", "password": {"env": "NOT_EXPORTED"}}
    board = midge_board(settings={"name": "shed", "board": "pico2-w", "wifi": wifi})
    with pytest.raises(TimeoutError, match=r"waited 0\.01 s"):
        board.connect().wait_for("nothing", timeout=0.01)
    with pytest.raises(TimeoutError):
        board.wait_for_output("nothing", timeout=0.01)


def test_the_host_can_publish_at_once(midge_board, tmp_path):
    (tmp_path / "app.py").write_text(
        "def setup(broker):\n    broker.subscribe('valve', lambda m: print('got', m.payload))\n"
    )
    board = midge_board(tmp_path / "app.py", cable=True)
    board.host.publish("valve", "1")
    board.wait_for_output("got b'1'")
    lamp = board.connect("lamp")
    board.host.publish("lamp", "on")
    assert lamp.wait_for("lamp") == [b"on"]
    board.power_cut()
    board.host.publish("valve", "2")
    board.wait_for_output("got b'2'")
    board.plug_in()
    board.host.publish("valve", "3")
    board.wait_for_output("got b'3'")
