"""Drives followers and heads on a virtual clock."""
