"""Obtains the programs that the simulator, the demo and the tests run.

They come from conda-forge into a per-user cache, once, with no conda and no root.
Any number of processes may ask at the same time, and an interrupted download starts afresh.
"""

import os
import shutil
import sys
from pathlib import Path

from midge_host.common.errors import CommandError
from midge_host.common.paths import CACHE, FIRMWARE


def micropython() -> Path:
    """Return the MicroPython unix port: the one that MIDGE_MICROPYTHON names, if it is set."""
    if chosen := os.environ.get("MIDGE_MICROPYTHON"):
        return Path(chosen)
    return conda_package("micropython", "1.29.0") / "bin" / "micropython"


def micropython_environment(*folders: Path) -> dict[str, str]:
    """Return an environment in which the unix port imports from folders, then the firmware."""
    search_path = ":".join([*map(str, folders), str(FIRMWARE), ".frozen"])
    return {**os.environ, "MICROPYPATH": search_path}


def mosquitto(program: str = "mosquitto") -> Path:
    """Return Mosquitto or one of its tools, such as mosquitto_pub; an installed one if there is."""
    if installed := shutil.which(program):
        return Path(installed)
    folder = "sbin" if program == "mosquitto" else "bin"
    return conda_package("mosquitto", "2.0") / folder / program


def conda_package(name: str, version: str) -> Path:
    """Return the folder in which that package is installed, fetching it first if need be."""
    prefix = CACHE / "runtimes" / f"{name}-{version}"
    complete = prefix / "complete"
    if not complete.exists():
        from filelock import FileLock

        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{prefix}.lock"):
            if not complete.exists():
                print(f"Fetching {name} {version} from conda-forge (once only)", file=sys.stderr)
                shutil.rmtree(prefix, ignore_errors=True)
                _install(f"{name}={version}", prefix)
                complete.touch()
    return prefix


def _install(spec: str, prefix: Path) -> None:
    import asyncio

    import rattler

    async def fetch() -> None:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [spec], virtual_packages=machine)
        await rattler.install(records, prefix, show_progress=False)

    try:
        asyncio.run(fetch())
    except Exception as error:  # rattler's errors share no narrower base
        cause = " ".join(str(error).split())
        raise CommandError(f"cannot fetch {spec} from conda-forge: {cause}") from None


if __name__ == "__main__":
    try:
        micropython()
        mosquitto()
    except CommandError as failure:
        sys.exit(failure.message)
