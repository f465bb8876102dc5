"""Draw the graph of a recipe's stages as text or as Mermaid, and lay it out for the report."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from networkx import DiGraph

Place = tuple[int, int]  # a column and a row


def stage_graph(jobs: Mapping[str, tuple[str, Iterable[str]]], all_edges: bool = False) -> "DiGraph":
    """Return the graph of stages, given each job's stage and the jobs that it reads.

    Unless `all_edges` is set, an edge that a longer path implies is left out.
    """
    import networkx

    graph = networkx.DiGraph()
    graph.add_nodes_from(stage for stage, _ in jobs.values())
    for stage, earlier in jobs.values():
        graph.add_edges_from((jobs[name][0], stage) for name in earlier if jobs[name][0] != stage)
    if not all_edges:
        graph.remove_edges_from(set(graph.edges) - set(networkx.transitive_reduction(graph).edges))
    return graph


def as_text(graph: "DiGraph") -> list[tuple[str, str]]:
    """Return each stage from top to bottom, with the drawing for its line, in the manner of `git log --graph`.

    Each stage that has readers further down holds a lane. A stage's line joins the lanes of those that it reads.
    """
    lanes: list[str | None] = []
    waiting = {stage: set(graph.successors(stage)) for stage in graph}
    lines = []
    for stage in graph:
        joined = [index for index, source in enumerate(lanes) if source and stage in waiting[source]]
        for source in graph.predecessors(stage):
            waiting[source].remove(stage)
        lanes = [source if source and waiting[source] else None for source in lanes]
        ended = [index for index in joined if lanes[index] is None]
        if None not in lanes:
            lanes.append(None)
        own = ended[0] if ended else lanes.index(None)
        left, right = min([own, *joined]), max([own, *joined])
        drawing = ""
        for index, source in enumerate(lanes):
            if index == own:
                drawing += "●"
            elif index in joined:
                corners = "├┼┤" if source else "╰┴╯"
                drawing += corners[0 if index == left else 2 if index == right else 1]
            else:
                drawing += "│" if source else "─" if left < index < right else " "
            drawing += "─" if left <= index < right else " "
        lanes[own] = stage if waiting[stage] else None
        lines.append((stage, drawing.rstrip()))
    return lines


def as_mermaid(graph: "DiGraph", labels: Mapping[str, str]) -> str:
    """Return a Mermaid flowchart. A stage's name may be one of Mermaid's keywords, so the nodes are numbered."""
    ids = {stage: f"s{index}" for index, stage in enumerate(graph)}
    lines = ["flowchart LR"]
    lines += [f'  {ids[stage]}["{labels[stage]}"]' for stage in graph]
    lines += [f"  {ids[source]} --> {ids[target]}" for source, target in graph.edges]
    return "\n".join(lines)


def layout(graph: "DiGraph") -> tuple[list[list[str | None]], dict[tuple[str, str], list[Place]]]:
    """Return the stages of each column, and for each edge the gaps through which it passes.

    An edge that skips a column gets a gap of its own there, shown as None, so that it runs behind no stage.
    """
    import networkx

    order = list(graph)
    generations = [sorted(stages, key=order.index) for stages in networkx.topological_generations(graph)]
    column_of = {stage: column for column, stages in enumerate(generations) for stage in stages}
    columns: list[list[str | None]] = [list(stages) for stages in generations]
    routes: dict[tuple[str, str], list[Place]] = {}
    for source, target in graph.edges:
        routes[source, target] = []
        for column in range(column_of[source] + 1, column_of[target]):
            routes[source, target].append((column, len(columns[column])))
            columns[column].append(None)
    return columns, routes
