"""Queues, endpoints, replay and request/reply: thin uses of the backlog and the trie."""
