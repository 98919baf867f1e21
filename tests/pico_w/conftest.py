import pytest

from tests.pico_w.site import Site, initialise, installed_image


@pytest.fixture(scope="session")
def initialised(tmp_path_factory):
    return initialise(tmp_path_factory.mktemp("settings"))


@pytest.fixture
def start(keep, initialised):
    """start(is_enlarged, ...) returns a Site. Enlarged pools are for 24 clients.

    `before` and `after` are code to run around the opening of `broker`.
    """
    file, passwords = initialised

    def start_site(is_enlarged, before="", after=""):
        opening = "from midge import launch\nbroker = launch.open_broker(launch.load_settings())"
        main = "\n".join([before, opening, after, "launch.serve(broker)"])
        site = keep(Site(installed_image(file, is_enlarged, main), passwords))
        site.watch()
        return site

    return start_site
