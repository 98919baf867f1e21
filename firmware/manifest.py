"""Freezes Midge into custom firmware, where its code runs from flash and takes little heap.

In your board's manifest: include("PATH/TO/midge/firmware/manifest.py")
Add `without=["upstreams", ...]` to leave out parts; midge_host/build/parts.py names them.
Even a frozen module keeps its globals in the heap, so they are linked first. That needs the
firmware's build to run on Python 3.11+.
"""

import atexit
import shutil
import sys
import tempfile
from pathlib import Path

# The build runs this file from its own folder, and reads the package after it has finished.
sys.path.insert(0, str(Path("../host").resolve()))
from midge_host.build import linker, parts

folder = tempfile.mkdtemp()
atexit.register(shutil.rmtree, folder)

sources = {}
for path in sorted(Path("midge").rglob("*.py")):
    sources[".".join(path.with_suffix("").parts)] = path.read_bytes()
without = ["computer", *(options.without or ())]  # type: ignore[name-defined]  # noqa: F821
left_out = parts.spare_files(sources, without)[-1]
linked = linker.link(sources, Path("loader.py").read_bytes())
# This is never imported. It keeps the modules' names in flash, and so out of the heap.
names = ", ".join(name.removesuffix(".__init__") for name in linked)
linked["midge.names"] = f"import {names}; {names}"
for name, text in linked.items():
    file = name.replace(".", "/") + ".py"
    if file not in left_out:
        Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, file).write_text(text, encoding="utf-8")

package("midge", base_path=folder, opt=1)  # type: ignore[name-defined]  # noqa: F821 - built in
