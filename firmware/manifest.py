"""Freezes Midge into custom firmware, where its code runs from flash and takes little heap.

In your board's manifest: include("PATH/TO/midge/firmware/manifest.py")
Even a frozen module keeps its globals in the heap, so they are linked first. That needs the
firmware's build to run on Python 3.11+.
"""

import atexit
import runpy
import shutil
import tempfile
from pathlib import Path

# The build runs this file from its own folder, and reads the package after it has finished.
linker = runpy.run_path("../host/midge_host/build/linker.py")
folder = tempfile.mkdtemp()
atexit.register(shutil.rmtree, folder)

sources = {}
for path in sorted(Path("midge").rglob("*.py")):
    sources[".".join(path.with_suffix("").parts)] = path.read_bytes()
for name, text in linker["link"](sources, Path("loader.py").read_bytes()).items():
    path = Path(folder, name.replace(".", "/") + ".py")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")

package("midge", base_path=folder, opt=1)  # type: ignore[name-defined]  # noqa: F821 - built in
