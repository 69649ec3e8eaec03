"""Modules that stand for the model and call ONNX Runtime. Its packages are an extra."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from parity.candidates.building import kept_for, put_tensors, require, take_tensors
from parity.candidates.export.capture import Call, without_objects
from parity.candidates.onnx import foreign
from parity.core.errors import Refusal
from parity.runners.example import Example
from parity.runners.torch.context import Context

if TYPE_CHECKING:
    from parity.candidates.onnx.session import Session


def build(module: nn.Module, context: Context) -> Any:
    require("onnx", "onnx", "onnxruntime", "onnxscript")
    if context.dtype == torch.bfloat16:
        raise Refusal("ONNX Runtime takes no bfloat16 tensors here; use float32 or float16")
    if module.training:
        raise Refusal("an ONNX graph is for inference; leave mode at eval")
    return (_from_file if context.options.file else _exported)(module, context)


class _Runner(nn.Module):
    """It has no children: none of the module's layers runs, and its weights are not the graph's."""

    def __init__(self, run: Any) -> None:
        super().__init__()
        self._run = [run]

    def __deepcopy__(self, memo: object) -> "_Runner":
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run[0](args, kwargs)


def _exported(module: nn.Module, context: Context) -> nn.Module:
    from parity.candidates.onnx import graphs

    exports, sessions = kept_for(context), dict[object, "Session"]()

    def prepared(call: Call) -> tuple["Session", Any]:
        signature = call.signature
        if signature not in exports:
            exports[signature] = graphs.export(call, context.options)
        if signature not in sessions:
            with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                graphs.save(exports[signature], call, path := Path(folder, "model.onnx"))
                sessions[signature] = _open(path, module, context)
        return sessions[signature], exports[signature].outline

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Call(module, args, kwargs)
        session, outline = prepared(call)
        feed = {graphs.input_name(number): tensor for number, tensor in enumerate(call.inputs)}
        return put_tensors(outline, session.run(feed))

    prepared(Call(module, context.example.args, dict(context.example.kwargs)))
    return _Runner(run)


def _from_file(module: nn.Module, context: Context) -> nn.Module:
    kept, example = kept_for(context), context.example
    if "file" not in kept:
        session = _open(Path(context.options.file), module, context)
        with torch.no_grad():
            returned = module(*example.args, **example.kwargs)
        kept["file"] = session, without_objects(take_tensors(returned)[0])
    session, outline = kept["file"]

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = Example(args=args, kwargs=kwargs, names=example.names).tensors()
        results = session.run(foreign.feed(list(session.inputs), given))
        return foreign.arrange(outline, dict(zip(session.outputs, results, strict=True)))

    return _Runner(run)


def _open(path: Path, module: nn.Module, context: Context) -> "Session":
    from parity.candidates.onnx.graphs import fuse
    from parity.candidates.onnx.session import Session

    if not context.options.optimize:
        return Session(path, context.device, None)
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        target = Path(folder, "fused.onnx")
        fused = fuse(path, target, module, context.options, gpu=context.device.type == "cuda")
        return Session(target, context.device, fused)
