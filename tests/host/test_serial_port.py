"""Serial ports of every kind carry bytes both ways, and never hold up the loop."""

import asyncio
import os
import pty
from types import SimpleNamespace

import pytest

from midge_host.bridge import usb
from midge_host.common.errors import CommandError
from midge_host.common.serial_port import SerialPort, run


def test_a_device_carries_bytes_survives_a_stall_and_reports_its_loss():
    async def main():
        board, host = pty.openpty()
        received = asyncio.Queue()
        port = await SerialPort.open(os.ttyname(host), 115200, received.put_nowait)
        with pytest.raises(ConnectionError, match="another program is using it"):
            await SerialPort.open(os.ttyname(host), 115200, print)
        port.write(b"\r")
        assert os.read(board, 1) == b"\r"
        for _ in range(2000):  # The board reads none of this.
            port.write(bytes(500))
        os.write(board, b"\x03")
        assert await received.get() == b"\x03"
        os.close(board)
        assert await port.lost == "it was unplugged"
        await port.close()
        os.close(host)

    run(main())


def test_a_port_with_no_descriptor_works_as_on_windows():
    async def main():
        received = asyncio.Queue()
        port = await SerialPort.open("loop://", 115200, received.put_nowait)
        port.write(b"x")
        assert await received.get() == b"x"
        await port.close()

    run(main())


def test_a_url_reaches_a_serial_server():
    async def main():
        async def echo_once(reader, writer):
            writer.write(await reader.read(10))
            writer.close()

        async with await asyncio.start_server(echo_once, "127.0.0.1", 0) as server:
            received = []
            url = f"socket://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            port = await SerialPort.open(url, 115200, received.append)
            port.write(b"x")
            await port.lost
            await port.close()
            assert received == [b"x"]

    run(main())


def test_a_port_that_cannot_open_says_why(tmp_path):
    (tmp_path / "file").touch()
    for device, cause in (("gone", "no such device"), ("file", "not a serial port")):
        with pytest.raises(ConnectionError, match=cause):
            run(SerialPort.open(str(tmp_path / device), 115200, print))
    with pytest.raises(CommandError, match="protocol 'sock' not known"):
        run(SerialPort.open("sock://127.0.0.1:1", 115200, print))


@pytest.mark.parametrize("serial_numbers", [("E6614103E7", "E66141040B"), ("0001", "0001")])
def test_usb_devices_are_followed_when_they_swap_names(monkeypatch, serial_numbers):
    def plug(**boards):
        ports = [
            SimpleNamespace(
                device=name, vid=1, pid=5, serial_number=serial_numbers[n], location=f"1-{n}:1.0"
            )
            for name, n in boards.items()
        ]
        monkeypatch.setattr(usb.list_ports, "comports", lambda: ports)

    follower = usb.UsbFollower()
    plug(COM3=0, COM4=1)
    follower.remember("COM3", "COM3")
    follower.remember("COM4", "COM4")
    plug(COM3=1)
    assert (follower.locate("COM3"), follower.locate("COM4")) == (None, "COM3")
    plug(COM3=1, COM9=0)
    assert (follower.locate("COM3"), follower.locate("COM4")) == ("COM9", "COM3")
