"""An order for a function's basic blocks in which diverged lanes meet again as they do on a GPU.

The core always runs a warp's lanes with the lowest pc. That reconverges at the first block that all
paths share, provided that every branch goes forward, except one at the very end of each loop, and
that a loop's blocks lie together. NVRTC's own order promises none of this.
"""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

Graph = Mapping[int, Sequence[int]]


@dataclass(eq=False)
class Loop:
    """Blocks on a cycle, in order. The first is the header."""

    parts: "list[int | Loop]"
    blocks: set[int]


def arrange(graph: Graph, entry: int) -> list[int | Loop]:
    """The blocks and loops that `entry` reaches, each before those that it leads to."""
    finished = postorder(graph, [entry])
    predecessors: dict[int, list[int]] = {block: [] for block in finished}
    for block in finished:
        for successor in graph[block]:
            predecessors[successor].append(block)
    # Kosaraju's algorithm. The block that names a component is the first of it to be reached.
    members: dict[int, list[int]] = {}
    seen: set[int] = set()
    for block in reversed(finished):
        if block not in seen:
            members[block] = postorder(predecessors, [block], seen)
    header_of = {block: header for header, blocks in members.items() for block in blocks}
    exits = {
        header: {header_of[to] for block in blocks for to in graph[block]} - {header}
        for header, blocks in members.items()
    }
    entries_left = dict.fromkeys(members, 0)
    for targets in exits.values():
        for target in targets:
            entries_left[target] += 1
    parts: list[int | Loop] = []
    ready = [entry]
    while ready:
        header = heapq.heappop(ready)
        blocks = set(members[header])
        if len(blocks) > 1 or header in graph[header]:
            rest = blocks - {header}
            inside = {block: [to for to in graph[block] if to in rest] for block in blocks}
            parts.append(Loop(arrange(inside, header), blocks))
        else:
            parts.append(header)
        for target in exits[header]:
            entries_left[target] -= 1
            if not entries_left[target]:
                heapq.heappush(ready, target)
    return parts


def postorder(graph: Graph, roots: Iterable[int], seen: set[int] | None = None) -> list[int]:
    """What the roots reach without passing through `seen`, which is updated."""
    seen = set() if seen is None else seen
    order: list[int] = []
    stack = [(-1, iter(roots))]
    while stack:
        node, successors = stack[-1]
        for successor in successors:
            if successor not in seen:
                seen.add(successor)
                stack.append((successor, iter(graph[successor])))
                break
        else:
            order.append(node)
            stack.pop()
    return order[:-1]


def blocks_in(part: int | Loop) -> set[int]:
    return part.blocks if isinstance(part, Loop) else {part}


def past_each(graph: Graph, parts: Sequence[int | Loop]) -> list[int]:
    """For each part, the first later one from which on all parts can be reached from it."""
    index_of = {block: index for index, part in enumerate(parts) for block in blocks_in(part)}
    reached = [0] * len(parts)
    for index in reversed(range(len(parts))):
        for block in blocks_in(parts[index]):
            for successor in graph[block]:
                reached[index] |= 1 << index_of[successor] | reached[index_of[successor]]
    everything = (1 << len(parts)) - 1
    return [max(index + 1, (everything & ~bits).bit_length()) for index, bits in enumerate(reached)]
