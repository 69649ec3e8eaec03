"""Opens an exported graph, or a user's file, as a function with the model's signature."""

import shutil
import weakref
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from parity.candidates.building import kept_for, put_tensors, require, take_tensors
from parity.candidates.export.capture import FlatCall, without_objects
from parity.candidates.onnx import foreign
from parity.core.errors import Refusal
from parity.sides.example import Example
from parity.sides.onnx.runner import OnnxRunner
from parity.sides.request import Weights
from parity.sides.torch.built import BuiltRunner
from parity.sides.torch.context import Context

if TYPE_CHECKING:
    from parity.sides.onnx.session import Session


class _Folder:
    """A temporary folder, which is removed with this object."""

    def __init__(self) -> None:
        self.path = Path(mkdtemp())
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def make_runner(plain: BuiltRunner) -> OnnxRunner:
    def load(dtype: torch.dtype | None, weights: Weights) -> Callable[..., Any]:
        require("onnx", "onnx", "onnxruntime", "onnxscript")
        if (dtype or plain.dtype) == torch.bfloat16:
            raise Refusal("ONNX Runtime takes no bfloat16 tensors here; use float32 or float16")
        if plain.train:
            raise Refusal("an ONNX graph is for inference; leave mode at eval")
        module = plain.plain_copy(dtype, plain.device, weights, shared=False)
        opened = _from_file if plain.options.file else _exported
        return opened(module, plain.context(dtype, plain.device))

    return OnnxRunner(**plain.common_fields(), load=load, takes_weights=not plain.options.file)


def _exported(module: nn.Module, context: Context) -> Callable[..., Any]:
    from parity.candidates.onnx import graphs

    exports, sessions = kept_for(context), dict[object, "Session"]()

    def prepared(call: FlatCall) -> tuple["Session", Any]:
        signature = call.signature
        if signature not in exports:
            exports[signature] = graphs.export(call, context.options)
        if signature not in sessions:
            folder = _Folder()
            graphs.save(exports[signature], call, path := folder.path / "model.onnx")
            sessions[signature] = _open(path, module, context, folder)
        return sessions[signature], exports[signature].outline

    def run(*args: Any, **kwargs: Any) -> Any:
        call = FlatCall(module, args, kwargs)
        session, outline = prepared(call)
        feed = {graphs.input_name(number): tensor for number, tensor in enumerate(call.inputs)}
        return put_tensors(outline, session.run(feed))

    prepared(FlatCall(module, context.example.args, dict(context.example.kwargs)))
    return run


def _from_file(module: nn.Module, context: Context) -> Callable[..., Any]:
    kept, example = kept_for(context), context.example
    if "file" not in kept:
        session = _open(Path(context.options.file), module, context, _Folder())
        with torch.no_grad():
            returned = module(*example.args, **example.kwargs)
        kept["file"] = session, without_objects(take_tensors(returned)[0])
    session, outline = kept["file"]

    def run(*args: Any, **kwargs: Any) -> Any:
        inputs = Example(args=args, kwargs=kwargs, names=example.names).tensors()
        results = session.run(foreign.feed(list(session.inputs), inputs))
        return foreign.arrange(outline, dict(zip(session.outputs, results, strict=True)))

    return run


def _open(path: Path, module: nn.Module, context: Context, folder: _Folder) -> "Session":
    from parity.candidates.onnx.graphs import fuse
    from parity.sides.onnx.session import Session

    if not context.options.optimize:
        return Session(path, context.device, None, folder)
    target = folder.path / "fused.onnx"
    fused = fuse(path, target, module, context.options, gpu=context.device.type == "cuda")
    return Session(target, context.device, fused, folder)
