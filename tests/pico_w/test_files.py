"""A Pico W whose image is not edited, with Midge as files."""

import pytest

from midge_host.common.boards import load_board
from midge_host.flashing import fit, plan
from midge_host.settings.for_board import for_board
from midge_host.settings.load import load_settings
from tests.pico_w.site import Site, initialise
from tools.pico.emulator import flash_image
from tools.pico.network import HOST

pytestmark = [pytest.mark.pico_w, pytest.mark.timeout(900)]

HEAP_BYTES = 205_000  # of the plain image


@pytest.mark.parametrize(("arguments", "count"), [([], 4), (["--uplink", HOST], 2)])
def test_it_serves_the_clients_that_flash_promises(keep, tmp_path, arguments, count):
    file, passwords = initialise(tmp_path, *arguments)
    settings = for_board(load_settings(file).for_broker(), load_board("pico-w"))
    settings = fit.as_files(settings, HEAP_BYTES)
    files = plan.package_files("armv6m", settings) | plan.start_files(settings)
    image = flash_image({path[1:]: data for path, data in files.items()}, board="pico-w")
    site = keep(Site(image, passwords))
    site.watch()
    clients = [site.connect(f"client{number}", persistent=not number) for number in range(count)]
    for client in clients:
        client.subscribe("boat/#")
    for number, client in enumerate(clients):
        assert client.publish(f"boat/{number}", bytes(1500), retain=True) == 0
    assert all(client.wait_for(count)[-1].payload == bytes(1500) for client in clients)
    assert site.pico.state().boots == 1
