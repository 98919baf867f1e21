"""A settings file reads the same however it was saved, and a mistake says how to fix it."""

import pytest

from midge_host.common.errors import CommandError
from midge_host.common.sizes import parse_size
from midge_host.settings.load import load_settings

GOOD = """name = "shed"
[store]
size = "512k"
[[listeners]]
port = 1884
[limits]
clients = 3
packet_bytes = "4 KiB"
"""
UPSTREAM = '[[upstreams]]\nurl = "mqtt://127.0.0.1"\n'


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, encoding="utf-8"):
        path = tmp_path / "midge.toml"
        path.write_bytes(text.encode(encoding))
        return load_settings(path)

    return write_and_load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_becomes_the_brokers_dictionary(load, encoding, newline):
    settings = load(GOOD.replace("\n", newline), encoding).for_broker()
    assert settings["name"] == "shed"
    assert settings["store"] == {"size": 524288}
    assert [(each["host"], each["port"]) for each in settings["listeners"]] == [("127.0.0.1", 1884)]
    assert settings["limits"] == {"clients": 3, "packet_bytes": 4096}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('nmae = "x"', "nmae: unknown key; did you mean name?"),
        ("[limits]\nclient = 3", "limits.client: unknown key; did you mean clients?"),
        ('[store]\nname = "x"', "store.name: unknown key; move it above the first [table]"),
        ("[listeners]\nport = 1", "listeners: write [[listeners]], with double brackets"),
        ('[[listeners]]\n[[listeners]]\nport = "1"', "listeners[2].port: write a whole number"),
        ("[[listeners]]\nport = 70000", "port: should be less than or equal to 65535"),
        ('[[listeners]]\nanonymous = "no"', "anonymous: write true or false"),
        ('[store]\nsize = "big"', "store.size: give a size in bytes, such as"),
        ('name = "a/b"', "name: use up to 32 letters"),
        ("name = shed", "not valid TOML: line 1: put text in quotes"),
        ("[[upstreams]]", "upstreams[1].url: missing"),
        ('[[upstreams]]\nurl = "localhost:1883"', "url: write it as mqtt://HOST:PORT"),
        (UPSTREAM + 'export = "a/#"', "export: write a list"),
        (UPSTREAM + 'import = ["a/#/b"]', "upstreams[1].import[1]: "),
        (UPSTREAM + 'ca_file = "ca.pem"', "certificates need a url that starts with mqtts://"),
        (UPSTREAM + UPSTREAM, "a name of its own"),
        (UPSTREAM + 'password = { env = "MIDGE_UNSET" }', "variable MIDGE_UNSET is not set"),
    ],
)
def test_a_mistake_names_the_key_and_the_fix(load, text, message):
    with pytest.raises(CommandError) as caught:
        load(text)
    assert message in caught.value.message
    assert "\n" not in caught.value.message


def test_utf16_is_refused_with_the_fix(load):
    with pytest.raises(CommandError, match="save it as UTF-8"):
        load(GOOD, "utf-16")


def test_secrets_come_from_the_environment_and_are_never_shown(load, monkeypatch):
    monkeypatch.setenv("BROKER_PASSWORD", "hunter2")
    settings = load(
        UPSTREAM
        + 'username = "me"\npassword = { env = "BROKER_PASSWORD" }\n'
        + 'fallbacks = ["mqtt://you:hunter%33@127.0.0.1:1884"]'
    )
    upstream = settings.upstreams[0]
    assert upstream.password.get_secret_value() == "hunter2"
    assert upstream.fallbacks[0].password == "hunter3"
    assert "hunter" not in f"{settings} {settings!r} {upstream.fallbacks[0]}"


@pytest.mark.parametrize(
    "text",
    [
        UPSTREAM + 'pasword = "hunter2"',
        UPSTREAM + 'password = ["hunter2"]',
        UPSTREAM + "password = hunter2",
        '[[upstreams]]\nurl = "mqtt://me:hunter2"',
        '[[upstreams]]\nurl = "http://me:hunter2@127.0.0.1"',
    ],
)
def test_a_mistake_near_a_secret_does_not_show_it(load, text):
    with pytest.raises(CommandError) as caught:
        load(text)
    assert "hunter" not in caught.value.message


def test_files_are_found_beside_the_settings(load, tmp_path):
    settings = load('[[upstreams]]\nurl = "mqtts://127.0.0.1"\nca_file = "ca.pem"')
    assert settings.upstreams[0].ca_file == str(tmp_path / "ca.pem")


def test_sizes():
    assert [parse_size(size) for size in (7, "7", "2k", "2 KB", "1.5MiB")] == [
        7,
        7,
        2048,
        2048,
        1572864,
    ]
    for ambiguous in ("1.024", "1,024", "-1", "0", True, "k"):
        with pytest.raises(ValueError, match="give a size"):
            parse_size(ambiguous)
