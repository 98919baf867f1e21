"""The real umqtt.simple, which most MicroPython devices use."""

import subprocess
import sys
import tarfile
from pathlib import Path

from midge_host.common.cache import cached


def umqtt_folder() -> Path:
    """Return a folder from which the unix port can import it."""
    return cached("umqtt.simple-1.3.4", _fetch)


def _fetch(folder: Path) -> None:
    """Its archive is made for MicroPython's installer, so pip will not even download it."""
    command = [sys.executable, "-m", "unearth", "micropython-umqtt.simple==1.3.4"]
    subprocess.run([*command, "--download", folder], check=True, capture_output=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        file = archive.extractfile("micropython-umqtt.simple-1.3.4/umqtt/simple.py")
        assert file
        source = file.read()
    (folder / "umqtt").mkdir()
    (folder / "umqtt" / "simple.py").write_bytes(source)
