"""Runs a JAX function one primitive at a time, to see every value that it computes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax


def every_value(function: Callable[..., Any], args: Sequence[Any]) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []

    def run(closed: Any, inputs: Sequence[Any], scope: str) -> list[Any]:
        program = getattr(closed, "jaxpr", closed)
        given = [*getattr(closed, "consts", ()), *inputs]
        known = dict(zip([*program.constvars, *program.invars], given, strict=True))

        def read(variables: Sequence[Any]) -> list[Any]:
            return [each.val if hasattr(each, "val") else known[each] for each in variables]

        for step in program.eqns:
            inner = step.params.get("call_jaxpr") or step.params.get("jaxpr")
            place = "/".join(filter(None, (scope, str(step.source_info.name_stack))))
            if inner is not None and step.primitive.name not in ("scan", "pallas_call"):
                results = run(inner, read(step.invars), place)
            else:
                results = step.primitive.bind(*read(step.invars), **step.params)
                results = results if step.primitive.multiple_results else [results]
                title = f"{step.primitive.name} in {place}".removesuffix(" in ")
                found.extend((f"value {len(found)}, from {title}", each) for each in results)
            known.update(zip(step.outvars, results, strict=True))
        return read(program.outvars)

    run(jax.make_jaxpr(function)(*args), args, "")
    return found
