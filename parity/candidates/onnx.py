"""Opens an exported graph, or a user's file, as a function with the model's signature."""

import copy
import io
import shutil
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from parity.candidates.building import Slot, kept_for, put_tensors, require, take_tensors
from parity.candidates.export import FlatCall, once_per_signature, without_objects
from parity.core.errors import Refusal, SpecError, unknown_name
from parity.sides import tree
from parity.sides.example import Example
from parity.sides.onnx.runner import OnnxRunner
from parity.sides.request import Weights
from parity.sides.torch.built import BuiltRunner
from parity.sides.torch.compilers import exporting
from parity.sides.torch.context import Context

if TYPE_CHECKING:
    from parity.sides.onnx.session import Session
# The first opset that has LayerNormalization.
_TORCHSCRIPT_OPSET = 17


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
    """One export serves every set of weights, each of which gets a file and a session."""
    graph_for = once_per_signature(partial(_export, context.options), kept_for(context))

    def open_session(call: FlatCall) -> tuple["Session", Any]:
        graph, outline = graph_for(call)
        return _open(module, context, partial(_save, graph, call)), outline

    session_for = once_per_signature(open_session, {})

    def run(*args: Any, **kwargs: Any) -> Any:
        session, outline = session_for(call := FlatCall(module, args, kwargs))
        feed = {f"input:{number}": tensor for number, tensor in enumerate(call.inputs)}
        return put_tensors(outline, session.run(feed))

    session_for(FlatCall(module, context.example.args, dict(context.example.kwargs)))
    return run


def _from_file(module: nn.Module, context: Context) -> Callable[..., Any]:
    kept, example = kept_for(context), context.example
    if "file" not in kept:
        session = _open(module, context, lambda _: Path(context.options.file))
        with torch.no_grad():
            returned = module(*example.args, **example.kwargs)
        kept["file"] = session, without_objects(take_tensors(returned)[0])
    session, outline = kept["file"]

    def run(*args: Any, **kwargs: Any) -> Any:
        inputs = Example(args=args, kwargs=kwargs, names=example.names).tensors()
        results = session.run(_feed(list(session.inputs), inputs))
        return _arrange(outline, dict(zip(session.outputs, results, strict=True)))

    return run


def _open(module: nn.Module, context: Context, file_in: Callable[[Path], Path]) -> "Session":
    """`file_in` gives the graph's file. It gets a temporary folder, which lasts as the session."""
    from parity.sides.onnx.session import Session

    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, folder := Path(mkdtemp()), ignore_errors=True)
        path, fused = file_in(folder), None
        if context.options.optimize:
            source, path = path, folder / "fused.onnx"
            fused = _fuse(source, path, module, context.options, gpu=context.device.type == "cuda")
        session = Session(path, context.device, fused)
        weakref.finalize(session, cleanup.pop_all().close)
    return session


def _export(options: Any, call: FlatCall) -> tuple[Any, Any]:
    """A graph whose weights are still inputs, and the outline of what the module returns."""
    import onnx

    inputs = {f"input:{number}": tensor for number, tensor in enumerate(call.inputs)}
    names = [*(f"weight:{name}" for name in call.weights), *inputs]
    export: Any = partial(torch.onnx.export, input_names=names, verbose=False)

    def dynamo(*traced: Any) -> Any:
        shapes = call.dynamic_shapes() if options.dynamic else None
        program = export(*traced, opset_version=options.opset, dynamic_shapes=shapes, dynamo=True)
        return program.model_proto

    def torchscript(*traced: Any) -> Any:
        # Fusions need to know that two axes are equal, which ONNX says by giving them one name.
        axes = {
            name: {axis: f"axis{axis}_was{size}" for axis, size in enumerate(tensor.shape)}
            for name, tensor in (inputs.items() if options.dynamic else ())
        }
        buffer, opset = io.BytesIO(), options.opset or _TORCHSCRIPT_OPSET
        export(*traced, buffer, opset_version=opset, dynamic_axes=axes, dynamo=False)
        return onnx.load_from_string(buffer.getvalue())

    with exporting():
        # The optimiser finds attention only in TorchScript's graphs, which not every model has.
        if options.exporter == "auto" and options.optimize:
            with suppress(Exception):
                return call.export(torchscript)
        return call.export(torchscript if options.exporter == "torchscript" else dynamo)


def _save(graph: Any, call: FlatCall, folder: Path) -> Path:
    """With the weights as constants, which is what the runtime folds and fuses."""
    import onnx

    model, path = copy.deepcopy(graph), folder / "model.onnx"
    for value in list(model.graph.input):
        if (weight := call.weights.get(value.name.partition("weight:")[2])) is not None:
            array = weight.detach().cpu().numpy()
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
            model.graph.input.remove(value)
    # One file holds at most 2 GB.
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def _fuse(source: Path, target: Path, module: nn.Module, options: Any, *, gpu: bool) -> list[str]:
    """Run the transformer optimiser. Returns the fused operators that the graph then holds."""
    from onnxruntime.transformers import optimizer

    config = getattr(module, "config", None)
    own = getattr(config, "model_type", None)
    model_type = options.model_type or (own if own in optimizer.MODEL_TYPES else "bert")
    if model_type not in optimizer.MODEL_TYPES:
        message = unknown_name("model type", model_type, optimizer.MODEL_TYPES)
        raise SpecError.at("candidate.model_type", message)
    with exporting():
        fused = optimizer.optimize_model(
            str(source),
            model_type,
            num_heads=getattr(config, "num_attention_heads", 0),
            hidden_size=getattr(config, "hidden_size", 0),
            # Constants are folded first, as an exporter that is given the weights does.
            opt_level=1,
            use_gpu=gpu,
        )
        fused.save_model_to_file(str(target), use_external_data_format=True)
    return sorted({node.op_type for node in fused.nodes() if node.domain == "com.microsoft"})


def _feed(wanted: Sequence[str], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A file's inputs: by name, or else by position. Fills in those that a tokenizer would add."""
    if not inputs.keys() & set(wanted):
        inputs = dict(zip(wanted, inputs.values(), strict=False))
    tensors = dict(inputs)
    if (ids := inputs.get("input_ids")) is not None:
        tensors.setdefault("attention_mask", torch.ones_like(ids))
        tensors.setdefault("token_type_ids", torch.zeros_like(ids))
        tensors.setdefault("position_ids", torch.arange(ids.shape[-1]).expand(ids.shape))
    if missing := [name for name in wanted if name not in tensors]:
        raise Refusal(
            f"the file takes {', '.join(missing[:4])}, and the model's inputs are "
            f"{', '.join(inputs)}; export it with those alone, and without a cache"
        )
    return tensors


def _arrange(outline: Any, results: Mapping[str, Tensor]) -> Any:
    """The file's `results` in the `outline` of the module's, by name or else by position.
    One that the file lacks is None, and is reported as missing."""
    slots = {slot: name for name, slot in tree.leaves(outline) if isinstance(slot, Slot)}
    found: list[Tensor | None] = [results.get(slots[slot]) for slot in sorted(slots)]
    if all(tensor is None for tensor in found):
        found = [*results.values(), *found][: len(found)]
    return put_tensors(outline, found)
