"""Payloads as people type them: text, JSON, CBOR or hex."""

import json
import os
from typing import IO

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
