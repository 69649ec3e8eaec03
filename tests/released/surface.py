"""Lists what users' programs may rely on, one fact a line.

At a release, `python -m tests.released.surface > tests/released/COMMIT.txt` records it.
"""

import inspect
import re
import tempfile
from pathlib import Path

from fastapi.openapi.utils import get_openapi
from parity_service.app import create_app
from parity_service.cli import build_app
from parity_service.settings import Settings, Variables
from parity_service.startup import open_service
from typer.main import get_command

import parity
import parity.plugins
import parity.repro
from parity.core.registry import CANDIDATES, CAUSES, CHECKS, MODELS, PROBES


def arguments(name, function):
    for position, argument in enumerate(inspect.signature(function).parameters.values()):
        positional = argument.kind is argument.POSITIONAL_OR_KEYWORD
        place = f"argument {position}" if positional else argument.kind.description
        yield f"{name}: {place} {argument.name}"
        if isinstance(argument.default, str | int | tuple | None):
            yield f"{name}: {place} {argument.name} = {argument.default!r}"


def names():
    for module in (parity, parity.plugins, parity.repro):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            yield full
            members = vars(value) if inspect.isclass(value) else {}
            fields = members.get("__dataclass_fields__", {})
            if not members or (fields and module is parity.plugins):
                yield from arguments(full, value)
            for member, function in members.items():
                if not member.startswith(("_", "model_")) and member not in fields:
                    yield f"{full}.{member}"
                    if inspect.isfunction(function):
                        yield from arguments(f"{full}.{member}", function)


def keys(title, block):
    schema = block.model_json_schema()
    for name, part in {"": schema, **schema.get("$defs", {})}.items():
        yield from (f"{title} {name}.{key}" for key in part.get("properties", ()))


def spec_and_report():
    yield from keys("spec", parity.Spec)
    yield from keys("report", parity.Report)
    implementations = {f"candidate {name}": each for name, each in CANDIDATES.items()}
    for name, family in MODELS.items():
        yield from (f"model {name} check {check}" for check in family.checks)
        yield from keys(f"model {name} config", family.config)
        yield from keys(f"model {name} inputs", family.inputs)
        implementations |= {f"model {name} side {i.name}": i for i in family.implementations}
    for title, implementation in implementations.items():
        yield title
        yield from keys(title, implementation.options)
    for name, check in CHECKS.items():
        yield f"check {name}"
        yield from keys(f"check {name}", check.settings)
    yield from (f"probe {name}" for name in PROBES)
    yield from (f"cause {name}" for name in CAUSES)


def flags(title, command):
    yield title
    for parameter in command.params:
        yield from (f"{title} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
        if parameter.envvar:
            yield f"{title} ${parameter.envvar}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{title} {name}", inner)


def routes(app):
    for path, methods in get_openapi(title="t", version="1", routes=app.routes)["paths"].items():
        for method, operation in methods.items():
            yield f"route {method.upper()} {path}"
            for parameter in operation.get("parameters", ()):
                yield f"route {method.upper()} {path} {parameter['in']} {parameter['name']}"
    # The dashboard's pages, which the schema leaves out.
    pending = list(app.routes)
    for route in pending:
        inner = getattr(route, "original_router", None) or getattr(route, "app", None)
        pending += getattr(inner, "routes", ())
        if "dashboard" in getattr(getattr(route, "endpoint", None), "__module__", ""):
            yield from (f"page {m} {re.sub('{[^}]*}', '{}', route.path)}" for m in route.methods)


def service():
    yield from flags("command parity", get_command(build_app()))
    with tempfile.TemporaryDirectory() as folder:
        yield from routes(create_app(open_service(Settings(data_dir=Path(folder)))))
    for block in Variables.__subclasses__():
        yield from (f"setting PARITY_{name.upper()}" for name in block.model_fields)


def surface():
    return sorted({*names(), *spec_and_report(), *service()})


if __name__ == "__main__":
    print("\n".join(surface()))
