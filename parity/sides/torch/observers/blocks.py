"""The repeated blocks of a deep model, and what one pass shows of each."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from parity.sides import tree
from parity.sides.request import Request
from parity.sides.torch.calls import Invocation, intercepted
from parity.sides.torch.fingerprints import fingerprint
from parity.sides.torch.instance import Instance
from parity.sides.torch.internals import uncompiled
from parity.sides.tracing import traced


def block_names(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The members of the outermost numbered lists of modules that have parts of their own."""
    children = dict(module.named_children())
    blocks = [
        n for n, child in children.items() if n.isdigit() and any(True for _ in child.children())
    ]
    for name, child in children.items():
        if name in blocks and len(blocks) > 1:
            yield prefix + name
        else:
            yield from block_names(child, f"{prefix}{name}.")


@dataclass(frozen=True)
class BlockCall:
    #: Equal for blocks that hold the same code and settings, and ran the same operators.
    kind: Hashable
    #: Its first tensor going in and coming out.
    given: Tensor | None
    made: Tensor | None
    #: What it returned, with each tensor replaced by the name of the argument that it can be taken
    #: from, or by None. It is None itself if the first tensor changes its shape.
    outline: tuple[Any] | None


@dataclass
class BlockPass:
    #: Those that were called once.
    blocks: dict[str, BlockCall] = field(default_factory=dict)
    #: The blocks, and the other modules that were watched, in the order of their calls.
    order: list[str] = field(default_factory=list)


class Argument(str):
    """Stands for the tensor that a block was given under this name."""


def tensors_given(args: Any, kwargs: Any) -> dict[str, Tensor]:
    return tree.tensors([args, kwargs])


def watch_blocks(
    instance: Instance,
    request: Request,
    blocks: Mapping[str, nn.Module],
    others: Mapping[str, nn.Module],
) -> BlockPass:
    seen, code = BlockPass(), {name: fingerprint(block) for name, block in blocks.items()}

    def record(invocation: Invocation) -> Any:
        seen.order.append(name := invocation.call.name)
        if name not in blocks:
            return invocation.run()
        given = tensors_given(invocation.args, invocation.kwargs)
        first = next((t.detach().clone() for t in given.values()), None)
        with traced() as trace:
            result = invocation.run()
        made = next((t.detach().clone() for t in tree.tensors(result).values()), None)
        shapes = tuple((key, t.shape, t.dtype) for key, t in given.items())
        kind = code[name], shapes, tuple(trace.events)
        seen.blocks[name] = BlockCall(kind, first, made, _outline(given, result))
        return result

    with uncompiled(), intercepted({**others, **blocks}, record):
        instance.run(replace(request, backward=False))
    counts = Counter(seen.order)
    seen.blocks = {name: call for name, call in seen.blocks.items() if counts[name] == 1}
    return seen


def _outline(given: Mapping[str, Tensor], result: Any) -> tuple[Any] | None:
    made, names = list(tree.tensors(result).values()), {id(t): name for name, t in given.items()}
    if not made or not given or not all(t.is_floating_point() and not t.is_nested for t in made):
        return None
    name, first = next(iter(given.items()))
    if (made[0].shape, made[0].dtype) != (first.shape, first.dtype):
        return None
    names[id(made[0])] = name
    # Attention weights, say, which a block returns in case they are wanted.
    return (
        tree.map_tensors(lambda _, t: Argument(names[id(t)]) if id(t) in names else None, result),
    )
