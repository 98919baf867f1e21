"""Where Midge's own files are, in a checkout and in an installed wheel alike."""

from pathlib import Path

from platformdirs import user_cache_path, user_data_path

_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parents[1]

FIRMWARE = _ROOT / "firmware"  # holds midge/, main.py and examples/
BOARDS = _ROOT / "boards"
CACHE = user_cache_path("midge")  # Anything here can be fetched or built again.
DATA = user_data_path("midge")  # The default stores are here, so it must last.
