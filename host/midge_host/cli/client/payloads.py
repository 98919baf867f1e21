"""Payloads as people type them: text, JSON, CBOR or hex."""

import functools
import json
import os
from collections.abc import Callable
from typing import IO, Any

import click

from midge import cbor
from midge_host.common.errors import CommandError, Exit

_PACKET_BYTES_MAX = 0x0FFFFFFF  # MQTT's own limit


def encode(data: bytes, encoding: str) -> bytes:
    try:
        if encoding == "hex":
            return bytes.fromhex(data.decode())
        if encoding == "cbor":
            return cbor.dumps(json.loads(data))
        if encoding == "json":
            json.loads(data)
    except (ValueError, RecursionError) as error:
        expected = "hex" if encoding == "hex" else "JSON"
        raise CommandError(f"the payload is not {expected}: {error}", Exit.USAGE) from None
    return data


def read_payload(text: str | None, file: IO[bytes] | None, encoding: str) -> bytes:
    if file and text is not None:
        raise CommandError("give a payload or --file, not both", Exit.USAGE)
    data = file.read(_PACKET_BYTES_MAX) if file else os.fsencode(text or "")
    if len(data) == _PACKET_BYTES_MAX:
        raise CommandError("the payload is longer than MQTT allows", Exit.USAGE)
    return encode(data, encoding)


text_argument = click.argument("text", metavar="[PAYLOAD]", required=False)
file_option = click.option("--file", type=click.File("rb"), help="Send this file; - is stdin.")
encode_option = click.option(
    "--encode",
    "encoding",
    type=click.Choice(["text", "json", "cbor", "hex"]),
    default="text",
    help="json checks the payload, cbor converts it from JSON, and hex reads its digits.",
)


def payload_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command [PAYLOAD], --file and --encode, which make its `payload` argument."""

    @functools.wraps(function)
    def gather(*rest: Any, text: str | None, file: Any, encoding: str, **options: Any) -> Any:
        return function(*rest, payload=read_payload(text, file, encoding), **options)

    return text_argument(file_option(encode_option(gather)))
