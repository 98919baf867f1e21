"""The options that say which node to talk to, and how to show what it says."""

import functools
import math
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from midge.topics.filters import EITHER, MQTT, compile_filter
from midge_host.cli.client.access import Access
from midge_host.common.errors import CommandError, Exit

if TYPE_CHECKING:
    from midge_host.cli.client.connection import Connection


class _Seconds(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        return self.fail("it must be a number", param, ctx) if math.isnan(seconds) else seconds


SECONDS = _Seconds(0, 1e6, min_open=True)
PORT = click.IntRange(1, 65535)
PATH = click.Path(path_type=Path)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


class Target(Access):
    """A node to connect to. The MQTT library is slow to import, so it waits until then."""

    def connect(
        self, client_id: str = "", manual_ack: bool = False
    ) -> AbstractContextManager[Connection]:
        from midge_host.cli.client.carriers import connect

        return connect(self, client_id, manual_ack)


def _option(name: str, metavar: str, text: str, **more: Any) -> tuple[str, Callable[[Any], Any]]:
    variable = "MIDGE_" + name.upper().replace("-", "_")
    return name, click.option(f"--{name}", metavar=metavar, help=text, envvar=variable, **more)


_CONNECTION_OPTIONS = dict(
    [
        _option("host", "HOST", "The node's address [this computer]."),
        _option("port", "N", "Its MQTT port [1884, else 1883].", type=PORT),
        _option("device", "PORT", "A board's serial port, even if a bridge holds it."),
        _option("baud", "N", "[115200]", type=click.IntRange(300), default=Target.baud),
        _option("node", "NAME", "Go on through the bridge to this board."),
        _option("user", "NAME", "Log in; the password is MIDGE_PASSWORD, or is asked for."),
        _option("tls", "", "Use TLS, and verify the certificate.", is_flag=True),
        _option("ca-file", "FILE", "Use TLS, and trust this authority.", type=FILE),
        _option(
            "timeout", "SECONDS", "For each answer [10].", type=SECONDS, default=Target.timeout
        ),
    ]
)


def fleet_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """As connection_options, but --node may be repeated. The names make the `nodes` argument."""
    text = "Go on through the bridge to this board; may be repeated."
    nodes = click.option(
        "--node", "nodes", metavar="NAME", help=text, multiple=True, envvar="MIDGE_NODE"
    )
    return _gathering(function, {**_CONNECTION_OPTIONS, "node": nodes})


def connection_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command the options for reaching a node, gathered in its `target` argument."""
    return _gathering(function, _CONNECTION_OPTIONS)


def _gathering(function: Callable[..., Any], table: dict[str, Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def gather(*arguments: Any, **options: Any) -> Any:
        target = Target(**{field.name: options.pop(field.name, None) for field in fields(Target)})
        if target.device and (target.node or options.get("nodes")):
            raise CommandError("give --device or --node, not both", Exit.USAGE)
        return function(*arguments, target=target, **options)

    for option in reversed(table.values()):
        option(gather)
    return gather


def report_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command that prints a node's answer --json too, as its `as_json` argument."""
    return json_option(connection_options(function))


def message_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command that prints messages --format too, as its `style` argument."""
    styles, text = click.Choice(["auto", "text", "json", "cbor", "hex"]), "How to read payloads."
    option = click.option("--format", "style", type=styles, default="auto", help=text)
    return option(report_options(function))


def wire_filter(text: str) -> str:
    """Return a filter, in either spelling, as it has to be sent over MQTT."""
    if prefix := re.match(r"\$(get|new|latest)/|\$(endpoint|replay|share)/[^/]+/", text):
        return prefix[0] + wire_filter(text[prefix.end() :])
    try:
        compiled = compile_filter(text.encode(), EITHER)
    except ValueError as error:
        raise CommandError(f"{text}: {error}", Exit.USAGE) from None
    if text.startswith("$smf/") or compiled == compile_filter(text.encode(), MQTT):
        return text
    levels = ["*" if level == "+" else level for level in text.removeprefix("!").split("/")]
    if levels[-1] == "#":
        raise CommandError(f"{text}: with * or !, write > in place of #", Exit.USAGE)
    return "$smf/" + "!" * text.startswith("!") + "/".join(levels)
