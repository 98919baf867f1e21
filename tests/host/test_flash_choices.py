"""Which MicroPython `midge flash` gives a board, and when it freezes Midge in."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from midge_host.build import rp2
from midge_host.build.image import pack_words
from midge_host.common.boards import all_boards, load_board
from midge_host.common.errors import CommandError
from midge_host.flashing import fit, releases
from midge_host.flashing.options import Options
from midge_host.flashing.program import Keep, Program, choose, obtain
from midge_host.flashing.repl import Identity
from tests.boards.blank import download_site, esp_firmware, uf2
from tests.boards.bootsel import take_uf2

OPTIONS = Options(Path(), None, None, False, None, False, False, False, False, "ask", False)


def running(name, **changes):
    """A board that runs the release which `midge flash` would download for it."""
    release = releases.release_for(load_board(name))
    found = Identity(
        machine=load_board(name).machine,
        build=release.build,
        banner=f"3.4.0; {release.banner}",
        version=tuple(map(int, release.version.split("."))),
        mpy=0,
        heap_bytes=200_000,
        filesystem=None,
        flash_bytes=4 << 20,
        frozen_midge=None,
        record={},
        runs_wifi=False,
    )
    return replace(found, **changes)


def chosen(name, found, psram=False, **options):
    return choose(load_board(name), {}, found, replace(OPTIONS, **options), psram)


@pytest.mark.parametrize("name", all_boards())
def test_a_profile_says_frozen_if_and_only_if_that_is_the_default(name):
    assert chosen(name, None).freezes == load_board(name).frozen
    assert not chosen(name, None, stock=True).freezes


def test_only_the_very_release_is_replaced_without_a_question():
    assert chosen("pico-w", running("pico-w")).is_same_micropython
    for banner in "MicroPython v1.28.0 on 2026-07-01", "MicroPython v1.29.0 on 2026-08-24":
        choice = chosen("pico-w", running("pico-w", banner=banner))
        kept = obtain(choice, "?", load_board("pico-w"), {}, OPTIONS)
        assert choice.freezes and "--yes" in kept.why_files


@pytest.mark.parametrize(
    ("name", "changes", "options", "why"),
    [
        ("pico-w", {}, {"stock": True}, "--stock"),
        ("pico-w", {"build": "PIMORONI_PICOLIPO"}, {}, "--firmware FILE --freeze"),
        ("pico-w", {"frozen_midge": "0.1.0"}, {}, ""),
        ("pico2-w", {"heap_bytes": 440_000}, {}, ""),
        ("esp32", {"heap_bytes": 4 << 20, "machine": "with SPIRAM with ESP32"}, {}, ""),
    ],
)
def test_a_board_keeps_its_micropython(name, changes, options, why):
    choice = chosen(name, running(name, **changes), **options)
    assert isinstance(choice, Keep) and why in choice.why_files
    assert bool(why) == bool(choice.why_files)


def test_an_s3_needs_a_later_release_than_the_others():
    assert not isinstance(chosen("esp32-s3", running("esp32-s3", version=(1, 26, 0))), Keep)
    assert isinstance(chosen("esp32-s3", running("esp32-s3", version=(1, 26, 1))), Keep)
    assert isinstance(chosen("pico2", running("pico2", version=(1, 25, 0))), Keep)


@pytest.mark.parametrize("served", [None, uf2(bytes(2000))], ids=["missing", "another file"])
def test_a_download_that_is_not_the_booted_file_leaves_a_running_board_with_files(
    keep, monkeypatch, tmp_path, served
):
    answers = {"/RPI_PICO_W-20260406-v1.28.0.uf2": (served, None)} if served else {}
    monkeypatch.setattr(releases, "DOWNLOADS", keep(download_site(answers)))
    monkeypatch.setattr("midge_host.common.cache.CACHE", tmp_path)
    kept = obtain(chosen("pico-w", running("pico-w")), "?", load_board("pico-w"), {}, OPTIONS)
    assert ("differs from the file" if served else "cannot download") in kept.why_files


def test_a_heap_that_was_measured_beside_the_radio_loses_only_the_packets_share():
    board, wifi = load_board("esp32-s3"), {"wifi": {"ssid": "shed"}}
    fit.check_heap(board, wifi, fit.heap_for_files(wifi) + (60 << 10), "")
    fit.check_heap(board, {}, fit.heap_for_files({}) - 30_000, "")
    with pytest.raises(CommandError, match="150 KiB of heap beside Wi-Fi"):
        fit.check_heap(board, wifi, 210 << 10, "")


@pytest.mark.parametrize("name", ["pico", "pico-w"])
def test_a_board_that_is_too_small_for_files_is_refused_before_its_image_is_replaced(name):
    program = Program(*[uf2(bytes(2000))] * 2, why_files="--stock was given")
    with pytest.raises(CommandError, match=r"as files Midge needs .*freeze Midge.*--stock"):
        fit.check_program(load_board(name), {}, program, running(name))


@pytest.mark.parametrize("upstreams", [[], [{}], [{"ca_file": "ca.pem"}]])
def test_a_blank_pico_2_w_is_judged_by_its_real_heap_and_not_by_the_estimate(upstreams):
    board, settings = load_board("pico2-w"), {"messaging": True, "upstreams": upstreams}
    fit.check_program(board, settings, Program(*[uf2(bytes(2000))] * 2), None)
    fit.check_heap(board, settings, fit.heap_for_files(settings), "")
    with pytest.raises(CommandError, match=r"has about 400 KiB of heap.*do without messaging"):
        fit.check_heap(board, settings, 400 << 10, "")


@pytest.mark.parametrize("files", [range(0x310000, 0x400000), range(0x200000, 0x300000)])
def test_an_esp32_whose_files_would_move_is_refused(files):
    board, program = load_board("esp32"), Program(*[esp_firmware("esp32")] * 2, "frozen")
    fit.check_program(board, {}, program, running("esp32", filesystem=range(2 << 20, 4 << 20)))
    with pytest.raises(CommandError, match="would be lost"):
        fit.check_program(board, {}, program, running("esp32", filesystem=files))


@pytest.mark.parametrize(
    ("declares", "size", "refusal"),
    [(True, 0x1000, None), (True, 0x1100, "would overwrite"), (False, 0x1000, "could be lost")],
)
def test_a_picos_new_image_must_be_seen_to_spare_its_files(declares, size, refusal):
    files = range(0x1000, 0x200000)
    places = rp2.FLASH_ADDRESS, rp2.FLASH_ADDRESS + files.start, len(files)
    declaration = b"MicroPython\0" + b"\x07\x00MP" + pack_words(*places)
    program = Program(*[uf2((declaration * declares).ljust(size, b"\0"))] * 2, "frozen")
    with pytest.raises(CommandError, match=refusal) if refusal else nullcontext():
        fit.check_program(load_board("pico"), {}, program, running("pico", filesystem=files))


def test_a_pico_has_no_first_page_from_the_first_block_to_the_last():
    old, program = b"old!" * 4096, bytes(range(251)) * 40
    file = rp2.to_uf2(program)
    for end in range(512, len(file), 512):
        assert take_uf2(old, file[:end])[:256] == b"\xff" * 256
    flash = take_uf2(old, file)
    assert flash.startswith(program) and flash[3 * 4096 :] == old[3 * 4096 :]
    assert rp2.from_uf2(file).startswith(program)
