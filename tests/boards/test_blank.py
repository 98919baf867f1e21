"""Installing MicroPython: the real esptool against a model of the chip, and faulty images."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from midge_host.build import rp2
from midge_host.cli import main
from midge_host.common.boards import load_board
from midge_host.common.errors import CommandError
from midge_host.flashing import micropython, releases
from midge_host.flashing.repl import Repl
from tests.boards.blank import (
    BOOTLOADER_AT,
    EspLoader,
    download_site,
    esp_firmware,
    esp_program,
    uf2,
)

FOREIGN = b"somebody's sketch " * 200_000
LITTLEFS = bytes(4) + b"\xf0\x0f\xff\xf7littlefs and a store"
UF2 = uf2(bytes(2000))
ESP32 = esp_firmware("esp32")
WIFI = 'wifi = { ssid = "shed" }'


@pytest.fixture
def flash(tmp_path, monkeypatch):
    """Run `midge flash` in this process, for a board on which MicroPython does not answer."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Repl, "enter", lambda _: False)
    monkeypatch.setattr("midge_host.flashing.flash.usb_ports", list)
    monkeypatch.setattr("midge_host.flashing.installing.usb_ports", list)
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr("midge_host.flashing.installing._RETURN_SECONDS", 0)
    # Nothing can be frozen into the images here, so files must fit a board that has no Wi-Fi.
    monkeypatch.setattr("midge_host.flashing.fit._LOADED_HEAP_BYTES", 184 << 10)
    (tmp_path / "drive").mkdir()
    (tmp_path / "drive/INFO_UF2.TXT").write_text("UF2 Bootloader v3.0\nBoard-ID: RPI-RP2\n")

    def run(board, device, *arguments, image=None, settings=""):
        (tmp_path / "midge.toml").write_text(f'board = "{board}"\n{settings}')
        if image is not None:
            (tmp_path / "image").write_bytes(image)
            arguments += "--firmware", "image"
        command = ["flash", "--device", device, *arguments]
        return CliRunner().invoke(main, command, catch_exceptions=False).output

    return run


@pytest.fixture(autouse=True)
def site(keep, tmp_path, monkeypatch):
    """What the download site serves, by path."""
    answers = {}
    monkeypatch.setattr(releases, "DOWNLOADS", keep(download_site(answers)))
    monkeypatch.setattr("midge_host.common.cache.CACHE", tmp_path / "cache")
    return answers


def flash_with(image, chip, rest=b""):
    return ((b"\xff" * BOOTLOADER_AT[chip] + image).ljust(2 << 20, b"\xff") + rest).ljust(
        4 << 20, b"\xff"
    )


def offer(site, name, image, psram=False):
    board = load_board(name)
    site["/" + releases.release_for(board, psram).url(board).rpartition("/")[2]] = image, None


@pytest.mark.parametrize("name", ["esp32", "esp32-s3", "esp32-c3"])
def test_an_esp32_is_erased_and_written_only_with_consent(flash, keep, site, name):
    chip = load_board(name).chip
    offer(site, name, esp_firmware(chip))
    loader = EspLoader(chip, FOREIGN)
    device, before = keep(loader.serving()), bytes(loader.flash)
    assert "Would ERASE" in flash(name, device, "--dry-run")
    assert "answer with --yes" in flash(name, device)
    assert loader.flash == before
    assert "Installed MicroPython" in flash(name, device, "--erase")
    assert loader.flash == flash_with(esp_firmware(chip), chip)


def test_an_esp32_whose_upgrade_was_interrupted_keeps_its_files(flash, keep):
    # The cut may also have come between an erase and a write of littlefs's first block.
    files = b"\xff" * 4096 + LITTLEFS
    loader = EspLoader("esp32", flash_with(ESP32[:5000], "esp32", files))
    assert "Installed MicroPython" in flash("esp32", keep(loader.serving()), "--erase", image=ESP32)
    assert loader.flash == flash_with(ESP32, "esp32", files)


def test_another_kind_of_esp32_is_left_alone(flash, keep):
    loader = EspLoader("esp32c3", FOREIGN)
    report = flash("esp32", keep(loader.serving()), "--erase", image=ESP32)
    assert "correct `board`" in report and "is ESP32-C3, not ESP32" in report
    assert loader.flash.startswith(FOREIGN)


FAULTY_IMAGES = {
    "empty": ("pico", b""),
    "a web page": ("pico", b"<!DOCTYPE html>".ljust(1024)),
    "cut within a block": ("pico", UF2[:-100]),
    "cut between blocks": ("pico", UF2[:-512]),
    "with a block whose end is damaged": ("pico", UF2[:-1] + b"?"),
    "with two blocks for one page": ("pico", UF2[:524] + UF2[12:16] + UF2[528:]),
    "with no first page": ("pico", UF2[:12] + (0x10100000).to_bytes(4, "little") + UF2[16:]),
    "for a Pico 2": ("pico", uf2(bytes(2000), "rp2350")),
    "a UF2 for an ESP32": ("esp32", UF2),
    "cut in the bootloader": ("esp32", ESP32[:100]),
    "cut in the application": ("esp32", ESP32[:-9000]),
    "cut in the digest": ("esp32", ESP32[:-1]),
    "damaged": ("esp32", ESP32[:-9000] + b"?" + ESP32[-8999:]),
    "the application alone": ("esp32", esp_program("esp32", bytes(99_000))),
    "for a C3": ("esp32-s3", esp_firmware("esp32c3")),
}


@pytest.mark.parametrize(("name", "image"), FAULTY_IMAGES.values(), ids=FAULTY_IMAGES)
def test_a_faulty_image_is_refused_before_the_board_is_touched(flash, tmp_path, name, image):
    device = "drive" if name == "pico" else "loop://"
    assert "image is not a whole" in flash(name, device, "--erase", image=image)
    assert not list(tmp_path.glob("drive/*.uf2"))


def test_a_pico_2s_image_may_start_with_a_block_for_any_chip(flash):
    """picotool adds it, as block 0 of 2, to work round a fault of the RP2350."""
    image = uf2(bytes(512), "absolute")[:512] + uf2(bytes(2000), "rp2350")
    assert "Would replace" in flash("pico2", "drive", "--dry-run", image=image)


def test_a_pico_is_not_given_another_chips_firmware(flash, tmp_path):
    report = flash("pico2", "drive", "--erase", image=uf2(bytes(2000), "rp2350"))
    assert "is not a Raspberry Pi Pico 2" in report
    assert not list(tmp_path.glob("drive/*.uf2"))


@pytest.mark.parametrize(
    "answer",
    [
        None,
        (b"<html>Sign in to this network</html>", None),
        (UF2[:1024], len(UF2)),
        (UF2[:1024], 0),
    ],
    ids=["missing", "a web page", "cut", "cut, with no length"],
)
def test_a_failed_download_is_neither_installed_nor_kept(flash, site, tmp_path, answer):
    path = "/RPI_PICO_W-20260406-v1.28.0.uf2"
    site.update({path: answer} if answer else {})
    report = flash("pico-w", "drive", "--erase")
    assert "cannot download" in report and "--firmware" in report
    assert not list(tmp_path.glob("drive/*.uf2"))
    site[path] = UF2, len(UF2)
    flash("pico-w", "drive", "--erase")
    assert (tmp_path / "drive/micropython.uf2").read_bytes() == rp2.to_uf2(rp2.from_uf2(UF2))


@pytest.mark.parametrize(
    ("name", "psram", "flags", "build"),
    [
        ("esp32", None, [], "ESP32_GENERIC-2"),
        ("esp32", None, ["--psram"], "ESP32_GENERIC-SPIRAM-2"),
        ("esp32", "quad", [], "ESP32_GENERIC-SPIRAM-2"),
        ("esp32-s3", "quad", [], "ESP32_GENERIC_S3-2"),
        ("esp32-s3", "octal", [], "ESP32_GENERIC_S3-SPIRAM_OCT-2"),
        ("esp32-s3", None, ["--psram"], "ESP32_GENERIC_S3-SPIRAM_OCT-2"),
    ],
)
def test_a_chip_with_psram_gets_the_build_that_uses_it(flash, keep, name, psram, flags, build):
    loader = EspLoader(load_board(name).chip, b"", psram)
    assert f"/{build}" in flash(name, keep(loader.serving()), "--dry-run", *flags)


@pytest.mark.parametrize(
    ("flash_mib", "settings", "flags", "advice"),
    [
        (2, "", [], "has 2 MiB of flash"),
        (4, WIFI, ["--stock"], "not frozen because --stock was given"),
        (4, WIFI, [], "not frozen because Midge cannot be frozen into ESP32_GENERIC-"),
    ],
)
def test_a_board_that_is_too_small_is_not_erased(
    flash, keep, site, flash_mib, settings, flags, advice
):
    offer(site, "esp32", ESP32)
    loader = EspLoader("esp32", FOREIGN, flash_mib=flash_mib)
    assert advice in flash("esp32", keep(loader.serving()), "--yes", *flags, settings=settings)
    assert loader.flash.startswith(FOREIGN)


@pytest.mark.parametrize(("psram", "report"), [(None, "with --freeze"), ("quad", "Installed")])
def test_an_s3_gets_files_and_wifi_only_if_it_has_psram(flash, keep, site, psram, report):
    offer(site, "esp32-s3", esp_firmware("esp32s3"))
    loader = EspLoader("esp32s3", FOREIGN, psram)
    assert report in flash("esp32-s3", keep(loader.serving()), "--yes", settings=WIFI)
    assert loader.flash.startswith(FOREIGN) == (not psram)


def test_an_image_with_files_of_its_own_is_refused(flash, keep):
    loader = EspLoader("esp32", flash_with(b"", "esp32", LITTLEFS))
    image = ESP32.ljust(2 << 20, b"\xff")
    assert "would overwrite" in flash("esp32", keep(loader.serving()), "--yes", image=image)
    assert loader.flash == flash_with(b"", "esp32", LITTLEFS)


def test_a_drive_comes_with_no_promise_about_its_files(flash):
    assert "its files may be lost" in flash("pico", "drive", image=UF2)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [("", "run `midge flash --stock"), (WIFI, "from an earlier version")],
)
def test_an_esp32_that_stays_silent_gets_the_plain_image_back(
    flash, keep, monkeypatch, settings, advice
):
    edited = ESP32[:0xF000] + esp_program("esp32", b"frozen" * 4000)
    monkeypatch.setattr("midge_host.build.edit.edit", lambda *_: (edited, []))
    monkeypatch.setattr("midge_host.build.edit.digest", lambda *_: "digest")
    loader = EspLoader("esp32", flash_with(b"", "esp32", LITTLEFS))
    device = keep(loader.serving())
    report = flash("esp32", device, "--yes", "--freeze", image=ESP32, settings=settings)
    assert advice in report
    assert "with Midge frozen in, the board is silent" in report and "has been put back" in report
    assert loader.flash[0x1000:].startswith(ESP32) and loader.flash[2 << 20 :].startswith(LITTLEFS)


def test_a_board_that_fails_in_its_frozen_code_is_told_the_way_back(flash, monkeypatch):
    monkeypatch.setattr("midge_host.build.edit.edit", lambda *_: (UF2, []))
    monkeypatch.setattr("midge_host.build.edit.digest", lambda *_: "digest")
    hung = Mock(**{"identity.side_effect": CommandError("timeout")})
    monkeypatch.setattr("midge_host.flashing.installing._reconnect", lambda *_: hung)
    report = flash("pico-w", "drive", "--yes", "--freeze", image=UF2, settings="messaging = true")
    assert "hold BOOTSEL" in report and "from an earlier version" in report


def test_the_drive_is_found_though_its_device_has_no_path(flash, tmp_path, monkeypatch):
    """As on macOS, where psutil then lists it only among all mounts."""
    drive = SimpleNamespace(mountpoint=str(tmp_path / "drive"), fstype="msdos")
    monkeypatch.setattr("psutil.disk_partitions", lambda all=False: [drive] * all)
    assert micropython.boot_drives() == [tmp_path / "drive"]


def test_a_missing_device_is_named(flash):
    assert flash("pico", "nowhere") == "midge: cannot open nowhere: no such device\n"
