"""Fusion by merging: sweeps that share axes become one sweep over those axes.

A block's statements form a dependence graph. Each sweep, in turn, tries to merge with those that it
depends on (vertical fusion) and with recent ones that read the same arrays or cover the same space
(horizontal fusion). A merge must leave the graph acyclic. One round merges one level; the inner
sweeps that it brings together merge in the next.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from arrkernel.ir import Aliases, Alloc, Array, Binder, Check, Op, Program, Stmt, Sweep, effects
from arrkernel.ir.facts import Facts
from arrkernel.optimise.clusters import NEEDS_REDUCTION, Cluster, Refusal, merge
from arrkernel.optimise.decisions import Decision
from arrkernel.optimise.structure import Restructurer

_RECENT_SIBLINGS = 4


def merge_sweeps(program: Program, decisions: list[Decision]) -> Program:
    return _Merger(program, decisions).run()


class _Merger(Restructurer):
    def __init__(self, program: Program, decisions: list[Decision]) -> None:
        super().__init__(program)
        self.decisions = decisions

    def arrange(self, body: list[Stmt], escaping: set[Binder]) -> Sequence[Stmt]:
        if sum(isinstance(s, Sweep) for s in body) < 2:
            return body
        record = self.decisions.append if self.sweep_depth == 0 else lambda decision: None
        graph = _Graph(self.aliases, self.b.facts, record)
        for s in body:
            graph.add(s)
        return graph.schedule() if graph.has_merged else body


class _Node:
    def __init__(self, position: int, statement: Stmt, facts: Facts) -> None:
        self.position = position
        self.statement = statement
        self.facts = facts
        self.needs: set[_Node] = set()
        self.bits = 1 << position if isinstance(statement, Sweep) else 0  # Its sweeps, as a set.
        self.ancestors = 0  # The sweeps that must come before it.
        self.merged_into: _Node | None = None

    @cached_property
    def cluster(self) -> Cluster:
        assert isinstance(self.statement, Sweep)
        return Cluster.of(self.position, self.statement, self.facts)

    @property
    def root(self) -> _Node:
        node = self
        while node.merged_into:
            node = node.merged_into
        return node

    def waits_indirectly_for(self, other: _Node) -> bool:
        roots = (need.root for need in self.needs)
        return any(root.ancestors & other.bits for root in roots if root not in (self, other))


class _Graph:
    def __init__(self, aliases: Aliases, facts: Facts, record: Callable[[Decision], None]) -> None:
        self.aliases = aliases
        self.facts = facts
        self.record = record
        self.nodes: list[_Node] = []
        self.sweeps: list[_Node] = []
        self.dependents: list[_Node] = []  # The nodes that come after some sweep.
        self.definers: dict[Binder, _Node] = {}
        self.writers: dict[Array, _Node] = {}
        self.readers: defaultdict[Array, list[_Node]] = defaultdict(list)  # Since the last write.
        self.last_check: _Node | None = None
        self.has_merged = False

    def add(self, s: Stmt) -> None:
        node, touched = _Node(len(self.nodes), s, self.facts), effects(s)
        sources = {
            self.writers[array]: array.name
            for array in self.aliases.closure(touched.reads | touched.writes)
            if array in self.writers
        }
        node.needs.update(sources, (self.definers[v] for v in s.free if v in self.definers))
        for array in self.aliases.closure(touched.writes):
            node.needs.update(self.readers.get(array, ()))
        if self.last_check:  # What follows a check may rely on it.
            node.needs.add(self.last_check)
        for need in node.needs:
            node.ancestors |= need.root.ancestors | need.root.bits
        self.nodes.append(node)
        if node.ancestors or node.bits:
            self.dependents.append(node)
        if isinstance(s, Sweep):
            recent = (self.readers.get(array, ())[-_RECENT_SIBLINGS:] for array in touched.reads)
            siblings = [other for others in recent for other in others]
            self.try_merges(node, node.needs, sources)
            self.try_merges(node, siblings, sources)
            self.try_merges(node, self.sweeps[-_RECENT_SIBLINGS:], sources)
            self.explain_waits(node)
            self.sweeps.append(node)
        self.definers.update(dict.fromkeys(s.binds, node))
        for array in touched.reads:
            self.readers[array].append(node)
        for array in touched.writes:
            self.writers[array] = node
            self.readers.pop(array, None)
        if isinstance(s, Check):
            self.last_check = node

    def try_merges(self, node: _Node, others: Iterable[_Node], sources: dict[_Node, str]) -> None:
        tried = set()
        for other in sorted(set(others), key=lambda other: -other.position):
            if not isinstance(other.statement, Sweep) or other.root in tried:
                continue
            tried.add(other.root)
            is_fused, reason = True, "they share one pass over the same elements"
            try:
                if other.root is not node.root:
                    self.merge(other.root, node.root)
            except Refusal as refusal:
                is_fused, reason = False, str(refusal)
            if is_fused or other in node.needs:
                spans = other.statement.span, node.statement.span
                self.record(Decision(*spans, sources.get(other, ""), is_fused, reason))

    def explain_waits(self, node: _Node) -> None:
        """Say why a sweep stays apart from a fold whose result it uses through scalar code."""
        for need in node.needs:
            if isinstance(need.statement, Op) and need.ancestors:
                source = self.nodes[need.ancestors.bit_length() - 1].statement
                spans = source.span, node.statement.span
                self.record(Decision(*spans, "", False, NEEDS_REDUCTION))

    def merge(self, first: _Node, second: _Node) -> None:
        if first.position > second.position:
            first, second = second, first
        if second.waits_indirectly_for(first) or first.waits_indirectly_for(second):
            raise Refusal("it needs something that can only be computed in between")
        first.cluster = merge(first.cluster, second.cluster, self.aliases, self.facts)
        second.merged_into = first
        first.needs = {need.root for need in first.needs | second.needs} - {first}
        first.bits |= second.bits
        first.ancestors = (first.ancestors | second.ancestors) & ~first.bits
        self.dependents.remove(second)
        for node in self.dependents:
            if node.ancestors & first.bits:
                node.ancestors |= first.ancestors | first.bits
        self.has_merged = True

    def schedule(self) -> list[Stmt]:
        """The nodes in their old order as far as possible, each allocation just before its use."""
        ordered: list[Stmt] = []
        done: set[_Node] = set()
        pending = sorted(self.nodes, key=lambda n: (isinstance(n.statement, Alloc), n.position))
        pending.reverse()
        while pending:
            node = pending[-1].root
            if waiting := {need.root for need in node.needs} - done:
                pending += sorted(waiting, key=lambda need: -need.position)
                continue
            pending.pop()
            if node not in done:
                done.add(node)
                is_merged = node.bits.bit_count() > 1
                ordered.append(node.cluster.sweep() if is_merged else node.statement)
        return ordered
