"""`midge deploy`, `logs` and `restart`, on simulated boards."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
import trustme

from midge_host.build import firmware
from midge_host.common.errors import Exit
from midge_host.flashing import plan
from midge_host.settings.passwords import hash_password
from tools.kit.processes import Midge, free_port, run_micropython, run_midge, wait_until

pytestmark = pytest.mark.fleet


def greeting(text):
    return f"def setup(broker):\n    print({text!r}, 42, sep=': ')\n"


def test_boards_at_any_depth_get_an_application_that_outlasts_a_power_cut(fleet):
    fleet.chain("north", "gate", "well", flags=("--board", "pico-w"))
    (fleet.folder / "words.py").write_text(f"LONG = {'x' * 3000!r}\n")
    app = "import words\ndef setup(broker):\n    print('version', len(words.LONG))\n"
    report = fleet.deploy("--node", "well", "--node", "north", app=app)
    assert report.index("north has kept") < report.index("well has kept")
    assert "version 3000\n" in fleet.logs("well") and "version" not in fleet.logs("gate")
    assert "well is up to date" in fleet.deploy("--node", "well", app=app)

    fleet.nodes["well"].power_cycle()
    assert "version 3000" in fleet.nodes["well"].output
    fleet.wait_for("well")
    assert fleet.midge("pub", "big", "y" * 3000, "--retain", "--node", "well").returncode == 0
    assert fleet.midge("get", "big", "--node", "well").stdout == f"big {'y' * 3000}\n"

    fleet.nodes["gate"].kill()
    wait_until(lambda: "gate is away" in fleet.midge("logs", "--node", "well").stderr, "the news")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("1 // 0", 'File "app.py", line 2, in setup'),
        ("import no_such_module", "ImportError"),
        ("while True: pass", "hung"),
        ("def hang():\n        while True: pass\n    broker.every(1, hang)", "hung"),
        ("broker.close()", "restarted"),
    ],
)
def test_an_application_that_does_not_start_is_rolled_back(fleet, fault, cause):
    (fleet.folder / "old.py").write_text(greeting("old"))
    fleet.chain("north", flags=("--app", fleet.folder / "old.py"))
    app = f"def setup(broker):\n    {fault}\n"
    report = fleet.deploy("--node", "north", "--patience", 5, app=app, code=Exit.FAILED)
    assert "north has rolled the change back" in report and cause in report
    logs = fleet.logs("north")
    assert "old: 42" in logs and "rolled back" in logs
    assert ("Traceback" in logs) == (cause not in ("hung", "restarted"))


def test_a_key_is_rotated_at_each_depth_and_no_board_is_cut_off(fleet):
    fleet.chain("north", "gate")
    fleet.write("north", "bridge", "gate", key="second", child_key="second")
    fleet.write("gate", "north", key="second")
    report = fleet.deploy("gate.toml", "--patience", 5, code=Exit.FAILED)
    assert "did not regain its link" in report and "its parent the new key first" in report

    port = fleet.nodes["bridge"].port
    fleet.nodes["bridge"].stop()
    fleet.write("bridge", None, "north", child_key="second")
    fleet.start("bridge", port=port)
    fleet.wait_for("gate")  # with both old keys
    report = fleet.deploy("gate.toml", "north.toml")
    assert "The bridge no longer accepts the old key of north" in report, report
    for file in ("bridge/keys.json", "north/board/midge.json", "gate/board/midge.json"):
        keys = (fleet.folder / file).read_text()
        assert "second key" in keys and "first key" not in keys
    fleet.wait_for("gate")


def test_mistakes_are_refused_before_any_board_changes(fleet):
    fleet.chain("north", "gate")
    (fleet.folder / "bad.toml").write_text('name = "gate"\nlisteners = [{ host = "0.0.0.0" }]')
    both = "--node", "north", "--node", "gate"
    assert "app.py, line 1" in fleet.deploy(*both, app="def setup(broker:\n", code=Exit.FAILED)
    assert "must define setup" in fleet.deploy(*both, app="x = 1", code=Exit.FAILED)
    assert "open to the network" in fleet.deploy("north.toml", "bad.toml", code=Exit.FAILED)
    assert "is for north" in fleet.deploy("north.toml", "--node", "gate", code=Exit.USAGE)
    missing = fleet.deploy("--node", "north", "--node", "barn", app=greeting("a"), code=Exit.FAILED)
    assert "there is gate, north" in missing
    assert "would copy /lib/midge_app" in fleet.deploy(*both, "--dry-run", app=greeting("a"))
    assert not any("restarting" in node.output for node in fleet.nodes.values())


def test_the_files_of_init_need_one_login_and_it_must_be_an_admin(fleet, monkeypatch):
    folder, port = fleet.folder, str(free_port())
    words = "--board", "pico-w", "--name", "north", "--ssid", "Farm", "--uplink", "127.0.0.1"
    run_midge("init", *words, cwd=folder, check=True)
    for source, name, old, new in (
        ("midge", "north", 'type = "udp",', f'type = "udp", port = {port},'),
        (
            "bridge",
            "bridge",
            '\ntype = "udp"',
            f'\ntype = "udp"\nhost = "127.0.0.1"\nport = {port}',
        ),
    ):
        text = (folder / f"{source}.toml").read_text().replace(old, new)
        for stem in (source, name):
            (folder / f"{stem}.toml").write_text(text)
        fleet.start(name)
    passwords = dict(map(str.split, (folder / "bridge.passwords").read_text().splitlines()))

    monkeypatch.setenv("MIDGE_PASSWORD", passwords["admin"])
    fleet.wait_for("north", "--user", "admin")
    with (folder / "midge.toml").open("a") as file:
        file.write(f'[[users]]\nname = "guest"\npassword = "{hash_password("welcome")}"\n')
    assert "has kept" in fleet.deploy("--node", "north", "--user", "admin", app=greeting("one"))

    monkeypatch.setenv("MIDGE_PASSWORD", passwords["device"])
    for command in (("deploy", "--app", "app.py"), ("logs",), ("restart",)):
        for login in ((), ("--user", "device")):
            assert fleet.midge(*command, "--node", "north", *login).returncode == Exit.DENIED
    monkeypatch.setenv("MIDGE_PASSWORD", "welcome")
    as_guest = "--port", fleet.nodes["north"].port, "--user", "guest"
    assert run_midge("pub", "x", *as_guest).returncode == 0
    assert run_midge("restart", *as_guest).returncode == Exit.DENIED


def test_logs_follow_a_lone_simulator_through_a_deploy_and_a_restart(start, keep, tmp_path):
    at, app = ("--port", start("sim").port), tmp_path / "app.py"
    logs = keep(Midge("logs", "--follow", *at))
    logs.wait_for("since its start")
    app.write_text(
        "def fail(message):\n    print('got', message.payload.decode())\n    raise KeyError(7)\n"
        "def setup(broker):\n    broker.subscribe('in', fail)\n    print('up \\x1b[2J\\u00e9')\n"
    )
    assert "sim has kept" in run_midge("deploy", "--app", app, *at, cwd=tmp_path).stdout
    run_midge("pub", "in", "this", *at, check=True)
    logs.wait_for("KeyError: 7")
    assert {"up \\x1b[2Jé", "got this", '  File "app.py", line 3, in fail'} <= set(logs.lines)

    assert run_midge("restart", *at).stdout == "sim has restarted.\n"
    wait_until(lambda: logs.lines.count("up \\x1b[2Jé") == 2, lambda: logs.output)
    assert "has kept" in run_midge("deploy", "--no-app", *at, cwd=tmp_path).stdout
    assert not (tmp_path / "sim/board/lib").exists()
    assert json.loads(run_midge("status", "--json", *at).stdout)["nodes"][0]["name"] == "sim"


def test_a_terminal_gets_a_progress_bar_and_word_of_a_failing_callback(start, tmp_path):
    (tmp_path / "app.py").write_text("def setup(broker):\n    broker.every(1, lambda: 1 // 0)\n")
    words = "deploy", "--app", "app.py", "--port", str(start("sim").port)
    screen, terminal = pty.openpty()
    command, shown = [sys.executable, "-m", "midge_host", *words], b""
    with subprocess.Popen(
        command, stdout=terminal, cwd=tmp_path, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(terminal)
        with suppress(OSError), open(screen, "rb", 0) as output:
            while data := output.read(4096):
                shown += data
    assert all(text in shown.decode() for text in ("━━", "on trial", "has kept", "has raised"))


def test_the_log_keeps_the_newest_lines_and_print_still_needs_no_heap(start, tmp_path):
    (tmp_path / "app.py").write_text(
        "import micropython, sys\n"
        "def setup(broker):\n"
        "    for number in range(5000): print('line', number)\n"
        "    print(1, 2, 3, 4, 5, file=sys.stderr)\n"
        "    micropython.heap_lock(); print('locked', 7); micropython.heap_unlock()\n"
    )
    board = start("sim", "--app", tmp_path / "app.py")
    assert {"line 0", "1 2 3 4 5", "locked 7"} <= set(board.lines)
    lines = run_midge("logs", "--port", board.port).stdout.splitlines()
    assert "no longer in the board's log" in lines[1] and lines[-2] == "1 2 3 4 5"
    assert lines[-1002:-2] == [f"line {number}" for number in range(4000, 5000)]


def test_a_certificate_goes_with_the_settings_and_a_wrong_one_is_rolled_back(
    start, mosquitto_with, tmp_path
):
    authority, secure = trustme.CA(), free_port()
    own = tmp_path / "broker.pem"
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(own)
    broker = mosquitto_with(f"listener {secure} 127.0.0.1", f"certfile {own}", f"keyfile {own}")
    file, on_board = tmp_path / "midge.toml", tmp_path / "sim/board/midge-tls/1-ca.der"
    at = "--port", start("sim").port

    def deploy(upstream, trusted):
        file.write_text(f"[[upstreams]]\n{upstream}")
        trusted.cert_pem.write_to_path(tmp_path / "ca.pem")
        return run_midge("deploy", "--patience", 5, *at, cwd=tmp_path).stdout

    over_tls = f'url = "mqtts://localhost:{secure}"\nca_file = "ca.pem"'
    assert "has kept" in deploy(over_tls, authority)
    assert "is up to date" in deploy(over_tls, authority)
    right = on_board.read_bytes()
    assert "did not regain its link" in deploy(over_tls, trustme.CA())
    assert on_board.read_bytes() == right
    assert "has kept" in deploy(f'url = "{broker.url}"', authority)
    assert not on_board.parent.exists()


def test_a_board_with_midge_as_files_gets_the_modules_that_it_comes_to_need(start, tmp_path):
    at, root = ("--port", start("sim").port), tmp_path / "sim/board"
    mpy = int(run_micropython("import sys; print(sys.implementation._mpy)"))
    settings = json.loads((root / "midge.json").read_text())
    for path, code in plan.package_files(firmware.architecture_of(mpy), settings).items():
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        (root / path[1:]).write_bytes(code)
    (tmp_path / "midge.toml").write_text("messaging = true")
    report = run_midge("deploy", "--dry-run", *at, cwd=tmp_path).stdout
    assert "copy /lib/midge/features/messaging/queue.mpy" in report and "router" not in report
    (root / "lib/midge/core/router.mpy").write_bytes(b"another build")
    assert "another build of Midge" in run_midge("deploy", *at, cwd=tmp_path).stderr


def test_settings_that_would_lock_every_admin_out_are_refused(start, tmp_path):
    user = f'[[users]]\nname = "owner"\npassword = "{hash_password("secret", 1)}"\n'
    (tmp_path / "midge.toml").write_text(user)
    deploy = "deploy", "--dry-run", "--port", start("sim").port
    assert "only a cable could reach sim" in run_midge(*deploy, cwd=tmp_path).stderr
    (tmp_path / "midge.toml").write_text("limits.topic_levels = 2")
    assert "topic_levels must be 4 or more" in run_midge(*deploy, cwd=tmp_path).stderr
    (tmp_path / "midge.toml").write_text(user + "admin = true")
    assert "would copy /midge.json" in run_midge(*deploy, cwd=tmp_path).stdout


def test_files_that_are_still_on_trial_are_not_called_up_to_date(start, keep, tmp_path):
    at, app = ("--port", start("sim").port), tmp_path / "app.py"
    app.write_text("def setup(broker):\n    broker.every(4, broker.close)\n")
    keep(Midge("deploy", "--app", app, *at))
    wait_until((tmp_path / "sim/board/lib/midge_app/midge_app.mpy").exists, "the trial")

    def check():
        return run_midge("deploy", "--dry-run", "--app", app, *at, cwd=tmp_path).stdout

    assert "would copy" in wait_until(check, "an answer")
