"""Obtain MicroPython 1.25 for i386, whose objects and small ints are the size of a board's.

`python -m tools.unix32` prints the path of the interpreter. It needs Debian on x86-64.
"""

import tempfile
from pathlib import Path

from midge_host.common.cache import cached
from tools.debian import Archive

_PACKAGES = ["micropython", "libc6", "libffi8", "libmbedcrypto16", "libmbedtls21", "libmbedx509-7"]

_LAUNCHER = """\
#!/bin/sh
root=${0%/*}
libraries=$root/usr/lib/i386-linux-gnu
exec "$libraries/ld-linux.so.2" --library-path "$libraries" "$root/usr/bin/micropython" "$@"
"""


def micropython32() -> Path:
    return cached("micropython-1.25-i386", _install) / "micropython"


def _install(root: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        Archive(Path(scratch), "i386").unpack_binaries(_PACKAGES, root)
    launcher = root / "micropython"
    launcher.write_text(_LAUNCHER)
    launcher.chmod(0o755)


if __name__ == "__main__":
    print(micropython32())
