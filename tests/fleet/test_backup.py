"""`midge backup` and `midge restore`, through the simulator, the bridge and Mosquitto."""

import os
import shutil
import threading

import pytest

from midge_host.cli.backup import archive, reading, restoring
from midge_host.cli.client.options import Target
from midge_host.cli.remote.board import RemoteBoard
from midge_host.common.errors import CommandError, Exit
from midge_host.settings.passwords import hash_password
from tools.kit.processes import run_midge, wait_until

pytestmark = pytest.mark.fleet

APP = "def setup(broker):\n    print('the old application')\n"
LARGE = bytes(range(256)) * 30


def run(*arguments, code=0):
    result = run_midge(*arguments)
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout + result.stderr


def retained(connect, port):
    client = connect(port)
    client.subscribe("tank/#")
    client.publish("tank/end", b"")
    wait_until(lambda: b"" in client.payloads, "the retained values")
    client.close()
    return {each.topic: each.payload for each in client.messages if each.retain}


@pytest.mark.parametrize("how", ["restore", "rename", "copy"])
def test_an_old_backup_undoes_nothing(fleet, mosquitto, connect, tmp_path, how):
    fleet.write("bridge", child="north")
    fleet.write("north", "bridge")
    with (tmp_path / "bridge.toml").open("r+") as file:
        text = file.read().replace(
            "keys.north", 'keys.spare = "the first key of spare", keys.north'
        )
        file.seek(0), file.write(text)
    (tmp_path / "app.py").write_text(APP)
    old = fleet.start("north", "--app", tmp_path / "app.py")
    sensor = connect(old.port)
    for topic, value in ("level", "1.5"), ("gone", "x"), ("same", "y"), ("mode", "old"):
        sensor.publish(f"tank/{topic}", value, retain=True)
    sensor.publish("reading", "delivered")
    file = tmp_path / "north.midge"
    run("backup", file, "--port", old.port)
    old.kill()
    shutil.copytree(tmp_path / "north", tmp_path / "copy")

    watcher = connect(mosquitto.port)
    watcher.subscribe("reading"), watcher.subscribe("tank/level")
    bridge = fleet.start("bridge", "--upstream", mosquitto.url)
    old.power_cycle()
    sensor = connect(old.port)
    sensor.publish("tank/level", "2.5", retain=True)
    sensor.publish("tank/gone", "", retain=True)
    sensor.publish("reading", "later")
    watcher.wait_for(4)
    old.kill()

    name = "spare" if how == "rename" else "north"
    fleet.write(name, "bridge")
    text = (tmp_path / f"{name}.toml").read_text()
    new = fleet._start("sim", settings=text, store="copy" if how == "copy" else "new")
    fleet.wait_for(name)
    connect(new.port).publish("tank/mode", "new", retain=True)
    if how != "copy":
        run("restore", file, "--port", bridge.port, "--node", name)
        assert "the old application" in fleet.logs("north")
    expected = {"tank/level": b"2.5", "tank/same": b"y", "tank/mode": b"new"}
    wait_until(lambda: retained(connect, new.port) == expected, "the newer values")
    connect(new.port).publish("reading", "last")
    watcher.wait_for(5)
    assert watcher.payloads == [b"1.5", b"delivered", b"2.5", b"later", b"last"]
    assert retained(connect, mosquitto.port) == retained(connect, bridge.port) == expected


def test_an_interrupted_restore_brings_everything_once(fleet, mosquitto, connect, tmp_path):
    fleet.write("bridge", child="north")
    fleet.write("north", "bridge", more="messaging = true")
    old = fleet.start("north")
    run("queue", "create", "jobs", "job/#", "--port", old.port)
    with connect(old.port, "valve", persistent=True) as valve:
        valve.subscribe("reading/#")
    sensor = connect(old.port)
    payloads = [b"%d" % number for number in range(150)] + [LARGE, LARGE[:700], b"end"]
    for payload in payloads:
        sensor.publish("reading/a", payload, ContentType="text/plain")
    sensor.publish("job/1", "paint")
    sensor.publish("tank/level", "1.5", retain=True)
    file = tmp_path / "north.midge"
    assert "waiting messages: 155" in run("backup", file, "--port", old.port)
    assert file.stat().st_mode & 0o077 == 0
    old.kill()
    saved = archive.read(file)

    fleet.write("north", "bridge")
    cable = tmp_path / "usb"
    flags = "--board", "pico-w", "--serial", cable
    new = fleet._start("sim", *flags, settings=tmp_path / "north.toml", store="new")
    connect(new.port).publish("reading/own", "first")

    def cut(step, done, total):
        if step == "Restoring the messages" and done > 50:
            new.power_cycle()
            raise KeyboardInterrupt

    target = Target(device=str(cable))
    with pytest.raises(KeyboardInterrupt), RemoteBoard(target) as board:
        restoring.restore(board, saved, cut, 30)
    run("restore", file, "--device", cable)
    assert "already" in run("restore", file, "--device", cable)
    with RemoteBoard(target) as board:
        rows = reading.read_contents(board, lambda *_: None).rows

    def essence(rows):
        return [row._replace(seq=0, targets=len(row.targets)) for row in rows if row.topic[0] != 36]

    assert essence(rows)[1:] == essence(saved.contents.rows)
    valve = connect(new.port, "valve", persistent=True)
    valve.wait_for(len(payloads))
    assert valve.payloads == payloads

    watcher = connect(mosquitto.port)
    watcher.subscribe("reading/#")
    fleet.start("bridge", "--upstream", mosquitto.url)
    stamps = [dict(each.properties.UserProperty) for each in watcher.wait_for(len(payloads) + 1)]
    assert watcher.payloads == [b"first", *payloads]
    assert [(each["boot"], int(each["seq"])) for each in stamps[1:]] == [
        (f"{row.boot:08x}", row.seq) for row in saved.contents.rows if row.topic == b"reading/a"
    ]
    wait_until(lambda: retained(connect, mosquitto.port) == {"tank/level": b"1.5"}, "the value")


def test_what_cannot_be_restored_is_refused_and_changes_nothing(start, connect, tmp_path):
    old, file = start("sim", store="old"), tmp_path / "a.midge"
    sensor = connect(old.port)
    for number in range(20):
        sensor.publish(f"tank/{number}", LARGE, retain=True)
    run("backup", file, "--port", old.port)
    small = start("sim", settings='name = "small"\nstore.size = 131072', store="small")
    assert "nothing has been changed" in run("restore", file, "--port", small.port, code=Exit.FULL)
    assert "restarting" not in small.output and retained(connect, small.port) == {}

    users = f'users = [{{ name = "ann", password = "{hash_password("secret")}" }}]'
    guarded = start("sim", settings=users, store="guarded")
    for command in "backup", "restore":
        login = "--port", guarded.port, "--user", "ann"
        result = run_midge(command, file, *login, env=os.environ | {"MIDGE_PASSWORD": "secret"})
        assert result.returncode == Exit.DENIED, result.stderr

    whole, saved = file.read_bytes(), archive.read(file)
    for data, complaint in (b"PK", "not an archive"), (whole[:-1], "damaged"), (whole[:14], "dam"):
        file.write_bytes(data)
        with pytest.raises(CommandError, match=complaint):
            archive.read(file)
    for path in "/main.py", "/lib/midge_app/../../x", "../x", "/midge-store/00001.seg":
        archive.write(file, saved.model_copy(update={"files": saved.files | {path: b""}}))
        with pytest.raises(CommandError, match="no board's backup"):
            archive.read(file)


def test_a_busy_board_is_saved_as_it_was_at_one_moment(start, connect, tmp_path):
    board = start("sim")
    with connect(board.port, "valve", persistent=True) as valve:
        valve.subscribe("tank/#")
    sensor, stopping = connect(board.port), threading.Event()
    sent = [sensor.publish(f"tank/{number % 7}", number, retain=True) for number in range(300)]

    def publish():
        while not stopping.wait(0.005):
            sent.append(sensor.publish(f"tank/{len(sent) % 7}", len(sent), retain=True))

    (thread := threading.Thread(target=publish)).start()
    try:
        run("backup", tmp_path / "a.midge", "--port", board.port)
    finally:
        stopping.set()
        thread.join()
    rows = archive.read(tmp_path / "a.midge").contents.rows
    waiting = [int(row.payload) for row in rows if row.targets]
    values = [int(row.payload) for row in rows if row.is_kept]
    assert len(waiting) > 300 and waiting == list(range(len(waiting))) and set(sent) == {0}
    assert values == list(range(values[0], values[0] + 7)) and values[-1] >= waiting[-1]


def test_a_logger_is_moved_by_cable_to_a_store_of_the_same_size(start, connect, tmp_path):
    def logger(name):
        return start("sim", "--serial", tmp_path / f"{name}.usb", settings=size, store=name)

    size, file = "store.size = 131072", tmp_path / "a.midge"
    old, count = logger("old"), 0
    sensor = connect(old.port)
    while sensor.publish(f"bed/{count % 4}/temperature", b"%024d" % count) == 0:
        count += 1
    run("backup", file, "--device", tmp_path / "old.usb")
    logger("new")
    assert f"waiting messages: {count:,}" in run("restore", file, "--device", tmp_path / "new.usb")


def test_a_backup_from_before_a_rotation_cuts_no_board_off(fleet, tmp_path):
    fleet.write("north", "bridge", "gate", key="retired", child_key="retired")
    run("backup", tmp_path / "north.midge", "--port", fleet.start("north").port)
    fleet.nodes["north"].kill()
    shutil.rmtree(tmp_path / "north")
    fleet.chain("north", "gate")
    result = fleet.midge("restore", "north.midge", "--node", "north", "--patience", 10)
    assert result.returncode == 0, result.stderr
    fleet.wait_for("gate")
