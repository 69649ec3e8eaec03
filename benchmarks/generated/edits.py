"""Faults: single edits of a function's syntax tree, which is read from the installed package."""

import ast
import copy
import hashlib
import inspect
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.generated.references import Reference


def _swaps(pairs: str) -> list[list[str]]:
    return [pair.split(">") for pair in pairs.split()]


_OPERATORS = _swaps(
    "Add>Sub Sub>Add Mult>Add Mult>Div Div>Mult Div>FloorDiv Pow>Mult BitAnd>BitOr BitOr>BitAnd "
    "And>Or Or>And Lt>LtE Lt>Gt LtE>Lt LtE>GtE Gt>GtE Gt>Lt GtE>Gt GtE>LtE Eq>NotEq NotEq>Eq"
)
_CALLS = _swaps(
    "sum>mean mean>sum sqrt>rsqrt rsqrt>sqrt sin>cos exp>exp2 expm1>exp log>log2 log1p>log "
    "tanh>sigmoid sigmoid>tanh erf>tanh silu>gelu softplus>relu softmax>log_softmax amax>amin "
    "maximum>minimum minimum>maximum clamp_min>clamp_max tril>triu triu>tril abs>relu"
)
_NAMESPACE = re.compile(r"(torch|F|nn|math|utils|aten|self)(\.(nn|functional|linalg))*")
# Dropping one of these changes nothing in a kernel that computes in float32.
_CASTS = {"to", "float", "type", "type_as", "contiguous"}


@dataclass(frozen=True, eq=False)
class Fault:
    #: The reference, the line counted from `def`, and the edit.
    id: str
    backward_only: bool
    statement: ast.stmt
    old: ast.AST
    new: ast.AST

    def applied(self, tree: Any) -> Any:
        # deepcopy takes what is in its memo as already copied.
        return copy.deepcopy(tree, {id(self.old): self.new})

    def diff(self) -> str:
        sides = ("-", self.statement), ("+", self.applied(self.statement))
        return "\n".join(f"  {sign} {ast.unparse(side).splitlines()[0]}" for sign, side in sides)


class Source:
    def __init__(self, reference: Reference) -> None:
        self.reference, function = reference, inspect.unwrap(reference.function())
        self.globals = function.__globals__
        self.tree: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        # They register the function or choose its precision, and a kernel needs neither.
        self.tree.decorator_list = []

    def compiled(self, fault: Fault | None = None) -> Callable[..., Any]:
        tree = ast.Module([fault.applied(self.tree) if fault else self.tree], [])
        scope: dict[str, Any] = {}
        exec(compile(ast.fix_missing_locations(tree), "<kernel>", "exec"), self.globals, scope)
        return scope[self.tree.name]

    def constants(self) -> list[float]:
        values = [node.value for node in ast.walk(self.tree) if isinstance(node, ast.Constant)]
        values += [value for each in self.reference.options.values() for value in each]
        return sorted({0, 1, *(abs(value) for value in values if type(value) in (int, float))})

    def faults(self) -> list[Fault]:
        name, found, seen = self.reference.name, [], Counter[str]()
        variables = {node.arg for node in ast.walk(self.tree) if isinstance(node, ast.arg)}
        variables |= {
            node.id
            for node in ast.walk(self.tree)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }
        variables -= {"self"} if self.reference.init else set()
        read: list[str] = []
        for statement, node in (pair for each in self.tree.body for pair in _walk(each, each)):
            edits = list(_edits(node, statement))
            if isinstance(node, ast.Name) and node.id in variables and type(node.ctx) is ast.Load:
                # The likeliest slip is the variable that was written down just before.
                others = [other for other in read if other != node.id][-1:]
                edits += [(f"{node.id}->{other}", ast.Name(other, ast.Load())) for other in others]
                read.append(node.id)
            for label, new in edits:
                key = f"{name}:{node.lineno - self.tree.lineno}:{label}"
                seen[key] += 1
                key += f"#{seen[key]}" * (seen[key] > 1)
                if label != "detach":
                    found.append(Fault(key, False, statement, node, new))
                # A backward function's own gradient is not what its kernel is for.
                if "backward" not in name:
                    found.append(Fault(f"{key}:backward", True, statement, node, new))
        return found


def shuffled(faults: Iterable[Fault], seed: int) -> list[Fault]:
    """By a hash of the id, so that adding a reference leaves the others' order as it was."""
    return sorted(faults, key=lambda fault: hashlib.sha256(f"{seed} {fault.id}".encode()).digest())


def _walk(node: Any, statement: ast.stmt) -> Iterator[tuple[ast.stmt, Any]]:
    """In source order, without what only checks arguments or orders an unordered result."""
    match node:
        case ast.Raise() | ast.Assert() | ast.keyword(arg="sorted" | "dtype" | "device"):
            return
        case ast.If(body=[*_, ast.Raise()], orelse=[]):
            return
        case ast.Expr(ast.Call(func)) if "check" in ast.unparse(func):
            return
    statement = node if isinstance(node, ast.stmt) else statement
    yield statement, node
    for child in ast.iter_child_nodes(node):
        if child is not getattr(node, "annotation", None):
            yield from _walk(child, statement)


def _with(node: Any, **fields: Any) -> Any:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _edits(node: Any, statement: ast.stmt) -> Iterator[tuple[str, ast.AST]]:
    op = node.ops[0] if isinstance(node, ast.Compare) else getattr(node, "op", None)
    for old, new in _OPERATORS:
        if type(op).__name__ == old:
            other = getattr(ast, new)()
            fields = {"ops": [other, *node.ops[1:]]} if hasattr(node, "ops") else {"op": other}
            yield f"{old}->{new}", _with(node, **fields)
    match node:
        case ast.Constant(bool(value)):
            yield f"{value}->{not value}", ast.Constant(not value)
        case ast.Constant(int(value)):  # This moves axes too.
            yield from ((f"{value}->{n}", ast.Constant(n)) for n in (value + 1, value - 1))
        case ast.Constant(float(value)):  # A wrong digit, and a wrong exponent.
            for n in (value * 1.1, value * 10) if value else (0.1,):
                yield f"{value:g}->{n:g}", ast.Constant(n)
        case ast.Name("dim", ast.Load()):
            yield from ((f"dim->{n}", ast.Constant(n)) for n in (0, -1))
        case ast.UnaryOp(op, operand):
            yield f"drop-{type(op).__name__}", operand
        case ast.BinOp(left, op, right):
            yield f"{type(op).__name__}->left", left
            yield f"{type(op).__name__}->right", right
        case ast.If() | ast.IfExp():
            yield from ((f"if->{b}", _with(node, test=ast.Constant(b))) for b in (True, False))
        case ast.Call(ast.Attribute(_, "where"), [_, first, second]):
            yield from (("where->True", first), ("where->False", second))
        case ast.Call(ast.Attribute(owner, name), args) if name not in _CASTS:
            kept = args[:1] if _NAMESPACE.fullmatch(ast.unparse(owner)) else [owner]
            yield from ((f"drop-{name}", each) for each in kept if type(each) is not ast.Starred)
            for new in (new for old, new in _CALLS if old == name):
                yield f"{name}->{new}", _with(node, func=_with(node.func, attr=new))
        case ast.Call(ast.Name(name), [first, *_]) if type(first) is not ast.Starred:
            yield f"drop-{name}", first
    if isinstance(statement, ast.Assign) and node is statement.value:
        yield "detach", ast.Call(ast.Attribute(node, "detach", ast.Load()), [], [])
