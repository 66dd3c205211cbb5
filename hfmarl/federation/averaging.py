"""The arithmetic of federation, as pure functions."""

import networkx as nx
import torch
from torch import Tensor


def staleness_discount(staleness: Tensor, exponent: float) -> Tensor:
    """(1 + τ)^−exponent"""
    return (1 + staleness.float()) ** -exponent


def mixing_weight(own_mass: Tensor, own_degree: int, peer_mass: Tensor, peer_degree: int) -> Tensor:
    """How far a head moves toward one neighbour: min(nᵢ/(dᵢ + 1), nⱼ/(dⱼ + 1)) / nᵢ.

    These are Metropolis weights scaled by cluster size. nᵢ · wᵢⱼ is symmetric, so a round conserves
    Σ nᵢ · xᵢ and the heads converge to the size-weighted mean.
    """
    flow = torch.minimum(own_mass / (own_degree + 1), peer_mass / (peer_degree + 1))
    return torch.where(own_mass > 0, flow / own_mass, 0.0)


def head_graph(topology: str, heads: int) -> "nx.Graph[int]":
    if topology == "complete":
        return nx.complete_graph(heads)
    return nx.cycle_graph(heads) if topology == "ring" and heads > 2 else nx.path_graph(heads)
