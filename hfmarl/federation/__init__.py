"""Followers and heads as state machines: no sockets, files or wall clock."""
