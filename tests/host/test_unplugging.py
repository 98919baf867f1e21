"""A cable may come out at any moment, even while its port is being set up."""

import errno
import itertools
import os
import pty
import termios

import pytest

from midge_host.common import serial_port


@pytest.mark.parametrize("lasts", [0, 1])
def test_a_port_that_goes_while_it_is_set_up_is_only_lost(lasts, monkeypatch):
    calls = itertools.count()

    def set_up(*_):
        if next(calls) >= lasts:
            raise termios.error(errno.EIO, "gone")

    async def cause(device):
        try:
            port = await serial_port.SerialPort.open(device, 115200, print)
        except ConnectionError as error:
            return str(error)
        await port.close()
        return port.lost.result()

    host, device = pty.openpty()
    monkeypatch.setattr(termios, "tcsetattr", set_up)
    try:
        assert serial_port.run(cause(os.ttyname(device))) == os.strerror(errno.EIO)
    finally:
        os.close(host)
        os.close(device)
