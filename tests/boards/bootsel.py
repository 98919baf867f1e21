"""The drive that a Pico offers for new firmware, played by a folder for an emulated board."""

import struct
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from click.testing import CliRunner

from midge_host.build import rp2
from midge_host.cli import main
from midge_host.flashing import micropython
from tools.pico import install

ABOUT = "UF2 Bootloader v3.0\nBoard-ID: RPI-RP2\n"


def take_uf2(flash, uf2):
    """Return flash as an RP2040's boot ROM leaves it after these blocks, taken in their order.

    It erases a sector when the first block for it comes, which it tells by the block's number.
    """
    flash, erased = bytearray(flash), set()
    for at in range(0, len(uf2), 512):
        address, size, number = struct.unpack_from("<III", uf2, at + 12)
        offset, data = address - rp2.FLASH_ADDRESS, uf2[at + 32 : at + 32 + size]
        if number // 16 not in erased:
            erased.add(number // 16)
            flash[offset & ~4095 : (offset | 4095) + 1] = b"\xff" * 4096
        page = int.from_bytes(flash[offset : offset + size]) & int.from_bytes(data)
        flash[offset : offset + size] = page.to_bytes(size)
    return bytes(flash)


def local_uf2(folder, board="pico"):
    """Write the MicroPython that is built for the emulator as a file for --firmware."""
    program = install.firmware(board).read_bytes()
    file = Path(folder, f"{board}.uf2")
    file.write_bytes(program if program.startswith(b"UF2\n") else rp2.to_uf2(program))
    return file


def flash(pico, folder, *arguments, on_the_way=lambda uf2: uf2):
    """Run `midge flash` in folder, in this process. Return click's result.

    `on_the_way` may change or cut short each file between the drive and the boot ROM.
    """
    with TemporaryDirectory() as mounts, chdir(folder):
        drive, copy_uf2 = Path(mounts, "RPI-RP2"), micropython.copy_uf2
        drive.mkdir()

        def boot_drives():
            if pico.state().halted != "bootsel":
                (drive / "INFO_UF2.TXT").unlink(missing_ok=True)
                return []
            (drive / "INFO_UF2.TXT").write_text(ABOUT)
            return [drive]

        def copy_and_boot(*arguments):
            copy_uf2(*arguments)
            (file,) = drive.glob("*.uf2")
            pico.load(take_uf2(pico.image(), on_the_way(file.read_bytes())))
            file.unlink()

        with (
            patch.multiple(micropython, boot_drives=boot_drives, copy_uf2=copy_and_boot),
            patch("midge_host.flashing.installing.usb_ports", lambda: usb_ports(pico)),
            patch("midge_host.flashing.flash.usb_ports", lambda: usb_ports(pico)),
        ):
            return CliRunner().invoke(main, ["flash", *map(str, arguments)], catch_exceptions=False)


def usb_ports(pico):
    return [] if pico.state().halted else [pico.url]
