"""The schema of a settings file, one module a section. One file describes one node.

The modules for_board, for_bridge and for_simulator add what follows from where the node runs.
Each then hands over to midge.settings.normalise, which has the defaults and the last word.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from midge.settings import Settings

    NodeSettings = Settings
else:
    NodeSettings = dict  # The firmware defines its types only for the type checker.
