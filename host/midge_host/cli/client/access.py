"""How to reach a node and log in to it, as the command line says."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Access:
    host: str | None = None
    port: int | None = None
    device: str | None = None
    baud: int = 115200
    node: str | None = None
    user: str | None = None
    tls: bool = False
    ca_file: Path | None = None
    timeout: float = 10
