"""Scenarios: the batched world contract, built-in worlds and their classical controllers."""
