"""The entry point of environments that were set up before the plugin moved to sim/."""

from midge_host.sim.pytest_plugin import *  # noqa: F403
