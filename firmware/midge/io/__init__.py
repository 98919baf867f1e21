"""Thin adapters between the protocols and sockets, serial ports and event loops.

A carrier of links is one module here, named in assemble.py's table of carriers. Its entry is
open_links(node, loop, settings, attach), which calls attach(link) for each link that it makes.
"""
