"""Drives followers and heads as separate processes, over Flower and the peer link."""
