"""The name under which an application imports what its callbacks are given."""

from midge.core.application import Publication as Publication
