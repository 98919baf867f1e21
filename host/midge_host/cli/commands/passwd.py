"""midge passwd"""

import secrets
import sys

import click

from midge_host.common.errors import CommandError
from midge_host.settings.passwords import ROUNDS, hash_password


@click.command()
@click.option("--generate", is_flag=True, help="Make up a strong password, and show it.")
@click.option(
    "--rounds",
    type=click.IntRange(1, 10_000_000),
    default=ROUNDS,
    show_default=True,
    help="More make a stolen hash harder to crack, and a user's first login slower.",
)
def command(generate: bool, rounds: int) -> None:
    """Hash a password for a [[users]] entry. It is asked for, or read from a pipe.

    \b
    Examples:
      midge passwd
      midge passwd --generate --rounds 100000
    """
    if generate:
        password = secrets.token_urlsafe(16)
        click.echo(f"The password is {password}", err=True)
    elif sys.stdin.isatty():
        password = click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    else:
        password = sys.stdin.readline().rstrip("\r\n")
    if not password:
        raise CommandError("the password is empty; type one, pipe one in, or use --generate")
    click.echo(f'password = "{hash_password(password, rounds)}"')
