"""The steps of a log that are whole: an agent's row, its next row, and the rows of all its neighbours."""

from dataclasses import dataclass

import networkx as nx
import numpy as np
from scipy.sparse import csr_array

from hfmarl.errors import UserError
from hfmarl.runs.logs import Indices, Log
from hfmarl.runs.tables import listing, on_lines

MAX_MEAN_DEGREE = 200


@dataclass(frozen=True)
class Transitions:
    log: Log
    rows: Indices
    """The log's rows that start a transition. `log.following[rows]` end them."""
    adjacency: csr_array
    """[agent, agent] in the order of `log.agents`."""
    moment: Indices
    """[row of the log] counts the steps through all episodes and sites."""
    notes: tuple[str, ...]
    """What was left out of the log and the graph, for the user."""

    def neighbours(self, rows: Indices) -> tuple[Indices, Indices]:
        """The log's rows of these transitions' neighbours, end to end, and how many belong to each."""
        agents = len(self.log.agents)
        links = self.adjacency[self.log.agent[rows]]
        owner = np.repeat(np.arange(len(rows)), np.diff(links.indptr))
        wanted, keys = self.moment[rows][owner] * agents + links.indices, self.moment * agents + self.log.agent
        found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        # A site need not have every agent of the graph.
        exists = keys[found] == wanted
        return found[exists], np.bincount(owner[exists], minlength=len(rows))


def find_transitions(log: Log, graph: "nx.Graph[str]", *, at_least: int = 1) -> Transitions:
    graph = _named_as_in(log, graph)
    notes = list(log.notes)
    if silent := sorted(set(graph) - set(log.agents)):
        notes.append(
            f"The log has no row for these agents of the graph, so their effects go unseen: {listing(silent)}."
        )
    adjacency = csr_array(nx.to_scipy_sparse_array(graph, log.agents, dtype=np.dtype(np.int32), weight=None))
    adjacency.sort_indices()
    if np.diff(adjacency.indptr)[log.agent].mean() > MAX_MEAN_DEGREE:
        raise UserError(f"Agents have over {MAX_MEAN_DEGREE} neighbours on average, the limit. Keep the direct links.")
    moment = np.cumsum((np.diff(log.episode, prepend=0) != 0) | (np.diff(log.step, prepend=log.step[0]) != 0))

    has_state = np.logical_and.reduce([~np.isnan(column.values) for column in log.states.values()])
    whole = has_state & ~np.isnan(log.action.values)
    continued = whole & ~np.isnan(log.reward.values) & (log.following >= 0) & has_state[log.following]

    def neighbours_among(group: Indices, counted: np.ndarray) -> Indices:
        """[row] how many of the agent's neighbours have a counted row in the same group."""
        ones, shape = np.ones(counted.sum(), np.int32), (group[-1] + 1, len(log.agents))
        present = csr_array((ones, (group[counted], log.agent[counted])), shape=shape).sign()
        counts = present @ adjacency
        counts.sort_indices()
        return np.asarray(counts[group, log.agent])

    surrounded = neighbours_among(moment, whole) == neighbours_among(log.site, np.ones_like(whole))
    if (lost := continued & ~surrounded).any():
        notes.append(f"A neighbour's row is missing at the step of {on_lines(log.line[lost])}. These were left out.")
    rows = np.flatnonzero(continued & surrounded)
    if len(rows) < at_least:
        raise UserError(
            f"{log.path} has too little data: its {len(log.line):,} rows give {len(rows):,} transitions, and at least "
            f"{at_least:,} are needed ({at_least - len(rows):,} more). A transition is an agent's rows at steps n and "
            f"n + 1 of one episode, with its neighbours' rows at step n. {' '.join(notes)}".strip()
        )
    return Transitions(log, rows, adjacency, moment, tuple(notes))


def _named_as_in(log: Log, graph: "nx.Graph[str]") -> "nx.Graph[str]":
    labels = nx.get_node_attributes(graph, "label")
    agents = set(log.agents)
    if len(set(labels.values())) == len(graph) and len(agents & set(labels.values())) > len(agents & set(graph)):
        graph = nx.relabel_nodes(graph, labels)
    if missing := [code for code, name in enumerate(log.agents) if name not in graph]:
        places = (f"{log.agents[code]} (line {log.line[log.agent == code].min()})" for code in missing)
        raise UserError(
            f"{log.path} has agents that are missing from the graph: {listing(places, len(missing))}. "
            f"The graph has {listing(graph)}. Add their edges; an agent with no neighbour takes a row with no target."
        )
    return graph
