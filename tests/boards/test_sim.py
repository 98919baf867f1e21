"""`midge sim` as a process: its flags, its errors, and how it ends."""

import signal
import socket

import pytest

from tools.kit.processes import free_port, is_listening, run_midge


@pytest.fixture
def sim(start):
    return lambda *flags, **more: (node := start("sim", *flags, store="store", **more), node.port)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_cleanly(sim, connect, number):
    process, port = sim()
    client = connect(port)
    client.subscribe("lazy")
    client.publish("lazy", b"not yet on flash", qos=0, retain=True)
    client.wait_for(1)
    process.popen.send_signal(number)
    assert process.wait() == 0 and len(process.lines) == 1

    client = connect(sim()[1])
    client.subscribe("lazy")
    assert client.wait_for(1)[0].payload == b"not yet on flash"


@pytest.mark.parametrize(
    "loop",
    [
        "while True: broker.poll(100)",
        "asyncio.create_task(broker.serve()); asyncio.run(asyncio.Event().wait())",
    ],
)
def test_a_signal_ends_an_application_with_a_loop_of_its_own(sim, tmp_path, loop):
    (tmp_path / "app.py").write_text(f"import asyncio\ndef setup(broker):\n    {loop}\n")
    assert sim("--app", tmp_path / "app.py")[0].stop() == 0


def test_sigkill_leaves_no_interpreter_and_no_live_link(sim, tmp_path):
    link = tmp_path / "cable"
    process, port = sim("--serial", link)
    assert link.is_char_device()
    process.kill()
    assert not is_listening(port) and not link.exists()
    process, _ = sim("--serial", link)
    assert link.is_char_device()
    process.stop()
    assert not link.is_symlink()


def test_a_boards_file_is_simulated_on_loopback_with_that_boards_limits(sim, connect, tmp_path):
    (tmp_path / "midge.toml").write_text(
        'board = "pico-w"\n[wifi]\nssid = "shed"\npassword = "correct horse"\n'
        '[[listeners]]\nhost = "0.0.0.0"\nanonymous = true\n[[uplink.via]]\ntype = "console"\n'
    )
    process, port = sim("--heap", "1M", settings=tmp_path / "midge.toml")
    assert f"127.0.0.1:{port}" in process.output
    assert [connect(port).connack.is_failure for _ in range(25)] == [False] * 24 + [True]


def test_an_application_imports_the_modules_beside_it(sim, tmp_path):
    (tmp_path / "helper.py").write_text("GREETING = 'hello from a helper'")
    (tmp_path / "main.py").write_text("import helper\ndef setup(broker): print(helper.GREETING)")
    assert "hello from a helper" in sim("--app", tmp_path / "main.py")[0].output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--board pico-x", "pico-w"),
        ("--heap lots", "512k"),
        ("--heap 40k", "heap is too small"),
        ("--port BUSY", "in use"),
        ("--serial mine.txt", "mine.txt exists"),
        ("--micropython /bin/true", "not a MicroPython"),
        ("--app mine.txt", "setup(broker)"),
        ("--app broken.py", "line 2"),
        ("--app failing.py", "cannot go on"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_cause(tmp_path, arguments, cause):
    (tmp_path / "mine.txt").write_text("precious")
    (tmp_path / "broken.py").write_text("def setup(broker):\n    x = = 1\n")
    (tmp_path / "failing.py").write_text(
        "from midge import MidgeError\ndef setup(broker): raise MidgeError('cannot go on')"
    )
    with socket.create_server(("127.0.0.1", 0)) as busy:
        words = arguments.replace("BUSY", str(busy.getsockname()[1])).split()
        result = run_midge("sim", "--store", "store", "--port", free_port(), *words, cwd=tmp_path)
    assert result.returncode != 0 and result.stdout == ""
    assert result.stderr.count("\n") == 1 and cause in result.stderr
    assert (tmp_path / "mine.txt").read_text() == "precious"
