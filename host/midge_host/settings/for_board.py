"""Completes a settings file with what follows from a board's profile."""

from collections.abc import Iterator
from typing import Any

from midge.board import hostname
from midge.errors import MidgeError
from midge.settings import Address, normalise
from midge_host.common.boards import Board
from midge_host.common.errors import CommandError
from midge_host.settings import NodeSettings

_WATCHDOG_SECONDS = 30
_ESP32_CONSOLE_RING_BYTES = 260  # The ring overflows silently.
_CLIENTS_BESIDE_TLS = 16  # A Pico W's network pools for more would take the heap that they need.
_ACCESS_POINT_ADDRESS = "192.168.4.1"  # It is the same on an ESP32 and a Pico.


def for_board(settings: dict[str, Any], board: Board) -> NodeSettings:
    """Return the settings to flash, or refuse what this board cannot do."""
    settings = {"watchdog": _WATCHDOG_SECONDS} | settings
    # The cable is how the command line reaches a board, even one that exports nothing.
    uplink = settings.get("uplink") or {"via": [{"type": "console"}], "export": []}
    settings["uplink"] = uplink | {"via": [_completed(each, board) for each in uplink["via"]]}
    if "downlinks" in settings:
        settings["downlinks"] = [_completed(each, board) for each in settings["downlinks"]]

    carriers = settings["uplink"]["via"] + settings.get("downlinks", [])
    uarts = [carrier["id"] for carrier in carriers if carrier["type"] == "uart"]
    if len(set(uarts)) < len(uarts):
        raise CommandError("two links are on one UART; give each its own id, tx and rx")
    kinds = {carrier["type"] for carrier in carriers}
    if "serial" in kinds:
        raise CommandError('a board has no "serial" link; use type = "console" or "uart"')
    wants_network = "udp" in kinds or settings.get("listeners") or settings.get("upstreams")
    if not board.has_wifi and (wants_network or "wifi" in settings):
        raise CommandError(
            f"{board.a_title} has no network; remove [wifi], [[listeners]], [[upstreams]] and "
            "UDP links, and reach it with `midge proxy`"
        )
    if settings.get("upstreams") and "ssid" not in settings.get("wifi", ()):
        raise CommandError("[[upstreams]] needs a network to join; add [wifi] with its ssid")
    for upstream in settings.get("upstreams", ()):
        if any(
            ":" in Address(url).host for url in [upstream["url"], *upstream.get("fallbacks", ())]
        ):
            raise CommandError("upstreams: a board has only IPv4; give a name or such an address")
    if wants_network and "wifi" not in settings:
        raise CommandError("listeners and UDP links need a network; add a [wifi] table")
    if board.frozen_clients and any("ca_file" in each for each in settings.get("upstreams", ())):
        settings["limits"] = {"clients": _CLIENTS_BESIDE_TLS} | settings.get("limits", {})
    try:
        return normalise(settings)
    except MidgeError as error:
        raise CommandError(str(error)) from None


def addresses(settings: NodeSettings) -> Iterator[tuple[str, str]]:
    """Yield each Wi-Fi network of a board, and what clients call the board there."""
    wifi = settings.get("wifi", {})
    if "ssid" in wifi:
        yield wifi["ssid"], hostname(settings["name"]) + ".local"
    if "access_point" in wifi:  # An ESP32 answers mDNS only once it has joined a network.
        yield wifi["access_point"]["ssid"], _ACCESS_POINT_ADDRESS


def _completed(carrier: dict[str, Any], board: Board) -> dict[str, Any]:
    if carrier["type"] == "console" and board.port == "esp32":
        # Also on chips with native USB, as most of their boards have a UART socket beside it.
        return {"ring": _ESP32_CONSOLE_RING_BYTES} | carrier
    if carrier["type"] == "uart":
        if carrier.get("id", board.uart.id) != board.uart.id and not carrier.keys() >= {"tx", "rx"}:
            raise CommandError(
                f"give tx and rx for UART {carrier['id']}; only UART {board.uart.id} has "
                f"default pins on {board.a_title}"
            )
        return board.uart.model_dump() | carrier
    return carrier
