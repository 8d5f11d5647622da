"""Which variables statements read and bind, for working out which values are still needed.

Names with a dot in them are *hidden*: temporaries that the rewriter makes up, which no user's
name can equal and which live outside the user's namespace.
"""

import ast
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
SCOPES = (*DEFINITIONS, ast.Lambda)

_serials = itertools.count(1)


def hidden_name() -> str:
    return f"tmp.{next(_serials)}"


def is_hidden(name: str) -> bool:
    return "." in name


@dataclass(frozen=True, slots=True)
class Usage:
    """`reads` may be read before they are bound here, `binds` may be bound or deleted, and `kills`
    are certainly bound if the end is reached. `jumps`: a `break` or `continue` may leave."""

    reads: frozenset[str] = frozenset()
    binds: frozenset[str] = frozenset()
    kills: frozenset[str] = frozenset()
    jumps: bool = False

    def live_before(self, live_after: frozenset[str]) -> frozenset[str]:
        if self.kills.isdisjoint(live_after) and self.reads <= live_after:
            return live_after
        return (live_after - self.kills) | self.reads


def usage(statement: ast.stmt) -> Usage:
    known = statement.__dict__.get("usage")
    if known is None:
        known = statement.__dict__["usage"] = _find_usage(statement)
    return known


def usage_of_block(statements: Iterable[ast.stmt]) -> Usage:
    reads: set[str] = set()
    binds: set[str] = set()
    kills: set[str] = set()
    jumps = False
    for part in map(usage, statements):
        reads |= part.reads - kills
        binds |= part.binds
        kills |= part.kills
        jumps |= part.jumps
    return Usage(frozenset(reads), frozenset(binds), frozenset(kills), jumps)


def seal(statement: ast.stmt) -> None:
    """Treat an outermost statement as one whole, so that nothing recurses into its blocks."""
    statement.__dict__.update(usage=_flat_usage(statement), is_sealed=True)


def awaits(statement: ast.stmt) -> bool:
    return any(
        isinstance(node, ast.Await | ast.AsyncFor | ast.AsyncWith) or getattr(node, "is_async", 0)
        for node in walk_scope(statement)
    )


def is_sealed(statement: ast.stmt) -> bool:
    return "is_sealed" in statement.__dict__


def nesting(statement: ast.stmt) -> int:
    """How deep its blocks go. Each `elif` is a level."""
    depth, level = 0, [statement]
    while level := [inner for outer in level for block in blocks_of(outer) for inner in block]:
        depth += 1
    return depth


def _find_usage(statement: ast.stmt) -> Usage:
    match statement:
        case ast.If():
            test = _flat_usage(statement.test)
            then, otherwise = usage_of_block(statement.body), usage_of_block(statement.orelse)
            return Usage(
                test.reads | then.reads | otherwise.reads,
                test.binds | then.binds | otherwise.binds,
                then.kills & otherwise.kills,
                then.jumps or otherwise.jumps,
            )
        case ast.For() | ast.While():
            body, otherwise = usage_of_block(statement.body), usage_of_block(statement.orelse)
            if isinstance(statement, ast.For):
                head = _flat_usage(statement.iter, statement.target)
                reads = head.reads | (body.reads - _plain_targets([statement.target]))
            else:
                head = _flat_usage(statement.test)
                reads = head.reads | body.reads
            binds = head.binds | body.binds | otherwise.binds
            return Usage(reads | otherwise.reads, binds, jumps=otherwise.jumps)
    flat = _flat_usage(statement)
    kills = _plain_targets(statement.targets) if isinstance(statement, ast.Assign) else frozenset()
    jumps = isinstance(statement, ast.Break | ast.Continue) or any(
        usage(inner).jumps for block in blocks_of(statement) for inner in block
    )
    return Usage(flat.reads, flat.binds, kills, jumps)


def _flat_usage(*roots: ast.AST) -> Usage:
    """Without regard to order. All that a nested function mentions counts as read."""
    reads: set[str] = set()
    binds: set[str] = set()
    for root in roots:
        for node in ast.walk(root):
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
                reads.add(node.id)
            elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                reads.add(node.target.id)
        binds.update(_bound_names(root))
    return Usage(frozenset(reads), frozenset(binds))


def _bound_names(root: ast.AST) -> Iterator[str]:
    for node in walk_scope(root):
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
                yield name
            case ast.alias():
                yield node.asname or node.name.partition(".")[0]
            case ast.MatchMapping(rest=str(name)):
                yield name
            case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar() if node.name:
                yield node.name
            case _ if isinstance(node, DEFINITIONS):
                yield node.name


def _plain_targets(targets: Sequence[ast.expr]) -> frozenset[str]:
    names: set[str] = set()
    for target in targets:
        if isinstance(target, ast.Name):
            names.add(target.id)
        elif isinstance(target, ast.Tuple | ast.List):
            names |= _plain_targets(target.elts)
    return frozenset(names)


def walk_scope(root: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but not into definitions, nor into the variables of comprehensions."""
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, SCOPES):
            pending += ast.iter_child_nodes(node)


def blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    """The blocks directly inside a compound statement that run in its own scope."""
    if isinstance(statement, DEFINITIONS):
        return []
    parts = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    own = [getattr(statement, field, None) for field in ("body", "orelse", "finalbody")]
    return [block for block in own + [part.body for part in parts] if block]
