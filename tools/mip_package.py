"""`python -m tools.mip_package` rewrites firmware/package.json, which must name every module."""

import json

import midge
from midge_host.common.paths import FIRMWARE


def package_json() -> str:
    paths = sorted(path.relative_to(FIRMWARE).as_posix() for path in FIRMWARE.glob("midge/**/*.py"))
    urls = ",\n".join(f"    {json.dumps([path, path])}" for path in paths)
    return f'{{\n  "version": "{midge.__version__}",\n  "urls": [\n{urls}\n  ]\n}}\n'


if __name__ == "__main__":
    (FIRMWARE / "package.json").write_text(package_json())
