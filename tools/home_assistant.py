"""Installs Home Assistant for its tests, with the Python that it needs, in the per-user cache."""

import subprocess
import sys
from pathlib import Path

from midge_host.common.cache import cached
from midge_host.sim import runtimes

VERSION = "2026.12.4"
# The MQTT integration imports these, which Home Assistant would otherwise fetch as it starts.
_MQTT_NEEDS = "paho-mqtt==2.1.0", "aiohasupervisor==0.11.0"


def python() -> Path:
    return runtimes.conda_package("python", "3.14") / "bin" / "python"


def packages() -> Path:
    return cached(f"home-assistant-{VERSION}", _install)


def _install(folder: Path) -> None:
    pip = [sys.executable, "-m", "pip", "--python", str(python()), "install", "--quiet"]
    wanted = [f"homeassistant=={VERSION}", *_MQTT_NEEDS]
    subprocess.run([*pip, "--no-compile", "--target", str(folder), *wanted], check=True)


if __name__ == "__main__":
    packages()
