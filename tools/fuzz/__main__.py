"""Runs each target under atheris, which steers by coverage. Its corpus stays in the cache."""

import subprocess
import sys
from pathlib import Path

import atheris
import click

from midge_host.common.paths import CACHE

_NAMES = ("mqtt", "link", "peer", "cbor", "store", "forgery")


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(_NAMES))
@click.option("--seconds", default=60, show_default=True, help="For each target.")
@click.option("--replay", type=click.Path(exists=True), help="Run one saved input.")
def main(names: tuple[str, ...], seconds: int, replay: str | None) -> None:
    if len(names) == 1:
        _fuzz(names[0], seconds, replay)
    for name in names or _NAMES:  # A process each, as libFuzzer never returns.
        if subprocess.call([sys.executable, "-m", "tools.fuzz", name, f"--seconds={seconds}"]):
            raise click.ClickException(f"{name} failed; give --replay the file named above")


def _fuzz(name: str, seconds: int, replay: str | None) -> None:
    with atheris.instrument_imports(include=["midge"]):
        from tools.fuzz.targets import SEEDS, TARGETS

        for seed in SEEDS[name]:  # Also loads what Midge imports only on demand.
            TARGETS[name](seed)
    corpus: Path = CACHE / "fuzz" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[name]):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [f"-max_total_time={seconds}", "-timeout=60", f"-artifact_prefix={corpus}-"]
    atheris.Setup([name, *options, replay or str(corpus)], TARGETS[name])
    atheris.Fuzz()


main()
