"""The media under the log: segment files, and flash programmed in place."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from midge.errors import StoreError
from midge.store.mount import open_medium
from tools.flash.nor import NorFlash, nor_medium
from tools.kit.processes import run_micropython, start_micropython, wait_until

ON_LITTLEFS = Path(__file__).with_name("media_on_littlefs.py")
SIZE = 8 * 4096


def open_folder(folder, size=SIZE):
    return open_medium(str(folder), size, lambda: None)


def read(medium, index, offset=0, size=4096):
    view = memoryview(bytearray(size))
    medium.read(index, offset, view)
    return bytes(view)


@pytest.mark.parametrize("port", ["rp2", "esp32"])
@pytest.mark.parametrize("check", re.findall(r"def (\w+)\(port\)", ON_LITTLEFS.read_text()))
def test_under_littlefs(check, port):
    run_micropython(ON_LITTLEFS, check, port, heap="128M")


@pytest.mark.bits32
@pytest.mark.parametrize("messages", [0, 6000])
def test_a_store_of_ten_mebibytes_opens_and_works_in_a_small_heap(tmp_path, messages):
    script, image = ON_LITTLEFS.with_name("large_on_littlefs.py"), tmp_path / "flash"
    image.touch()
    run_micropython(script, "fill", image, messages, heap="4M")
    output = run_micropython(script, "open", image, 72 << 10, heap="1M")
    assert output.split() == [str(2688 * 4096), str(messages + 200)]


@pytest.mark.parametrize("kind", ["files", "flash"])
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 7), st.binary(max_size=700)), max_size=30))
def test_reads_see_every_write_at_once(tmp_path_factory, kind, writes):
    if kind == "files":
        medium = open_folder(tmp_path_factory.mktemp("store"))
    else:
        medium = nor_medium(NorFlash(8))
    medium.provide(8)
    expected = [b""] * 8
    for index, data in writes:
        if not data or len(expected[index] + data) > 4096:
            medium.erase(index)
            expected[index] = b""
        medium.write(index, len(expected[index]), memoryview(data))
        assert read(medium, index, len(expected[index]), len(data)) == data
        expected[index] += data
    assert [read(medium, i) for i in range(8)] == [data.ljust(4096, b"\xff") for data in expected]
    medium.close()


def test_flash_that_ignores_a_program_or_an_erase_is_noticed():
    flash = NorFlash(2)
    medium = nor_medium(flash)
    flash.memory[3] = 0
    medium.write(0, 0, memoryview(b"hello"))
    with pytest.raises(OSError, match="did not take"):
        medium.sync()
    flash.ioctl = lambda operation, argument: 0
    with pytest.raises(OSError, match="did not take"):
        medium.erase(0)


def test_torn_operations_change_only_the_bits_that_they_were_changing():
    flash = NorFlash(1)
    flash.writeblocks(0, b"\x0f" * 256, 0)
    programs = {flash.torn(0, b"\x33" * 256, seed) for seed in range(100)}
    assert len(programs) > 50
    assert {byte for image in programs for byte in image[:256]} == {0x03, 0x07, 0x0B, 0x0F}
    assert {image[256:] for image in programs} == {b"\xff" * 3840}
    assert len({flash.torn(0, None, seed) for seed in range(100)}) > 50


def test_missing_and_short_files_read_as_erased_until_provided(tmp_path):
    medium = open_folder(tmp_path)
    medium.provide(4)
    medium.close()
    (tmp_path / "00000.seg").unlink()
    (tmp_path / "00002.seg").write_bytes(bytes(100))
    medium = open_folder(tmp_path)
    assert (medium.extent, medium.absent) == (4, [0, 2])
    assert read(medium, 2) == b"\xff" * 4096
    assert (tmp_path / "00002.seg").stat().st_size == 100
    medium.provide(4)
    assert [path.stat().st_size for path in tmp_path.glob("*.seg")] == [4096] * 4
    medium.close()


def test_a_folder_keeps_its_segment_size(tmp_path):
    medium = open_folder(tmp_path, 4 << 20)
    medium.provide(3)
    medium.close()
    (tmp_path / "00001.seg").write_bytes(bytes(4096))
    medium = open_folder(tmp_path, 64 << 20)
    assert (medium.segment_bytes, medium.count, medium.absent) == (32768, 2048, [1])
    medium.close()
    with pytest.raises(StoreError, match="at most 1073741824"):
        open_folder(tmp_path, 2 << 30)


def test_a_file_is_not_a_store(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="not a folder"):
        open_folder(tmp_path / "file")


def test_a_store_is_held_by_one_process_until_that_is_killed(tmp_path):
    script = """
        import sys, time
        from midge.store.mount import open_medium
        medium = open_medium(sys.argv[1], None, lambda: None)
        print("holding")
        time.sleep(300)
    """
    with start_micropython(script, tmp_path) as holder:
        wait_until(lambda: "holding" in holder.output)
        with pytest.raises(StoreError, match="already in use"):
            open_folder(tmp_path)
        holder.kill()
    medium = open_folder(tmp_path)
    with start_micropython(script, tmp_path) as second:
        assert second.wait(60) != 0
        assert "already in use" in second.output
    medium.close()
