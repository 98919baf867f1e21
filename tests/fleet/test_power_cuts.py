"""After a power cut at any instant of a deploy, a board has all the old files or all the new."""

from pathlib import Path

import pytest

from tools.kit.processes import board_build, run_micropython


@pytest.mark.parametrize(
    "tears", [pytest.param(1, marks=pytest.mark.fleet), pytest.param(4, marks=pytest.mark.long)]
)
@pytest.mark.parametrize("ending", ["kept", "rolled back"])
@pytest.mark.parametrize("port", ["rp2", "esp32"])
def test_a_change_is_whole_or_absent(port, ending, tears):
    script = Path(__file__).with_name("cuts_on_littlefs.py")
    printed = run_micropython(
        script, port, ending, tears, seconds=280, heap="32M", path=[board_build()]
    )
    assert int(printed.split()[0]) > 100 * tears
    print(printed)


def test_a_change_fits_beside_a_default_store_and_a_full_flash_rolls_it_back():
    run_micropython(Path(__file__).with_name("room_on_littlefs.py"), path=[board_build()])
