"""One module for each `midge` command, which it exposes as `command`."""
