"""Makes ONNX files: one export for each signature, and then a file for each set of weights."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import nn

from parity.candidates.export.capture import FlatCall, exporting
from parity.core.errors import SpecError, unknown_name

# The first with LayerNormalization.
_TORCHSCRIPT_OPSET = 17


@dataclass(frozen=True)
class Graph:
    """An export whose weights are still inputs."""

    model: Any
    #: What the module returns, with a slot for each of the graph's outputs.
    outline: Any


def weight_name(name: str) -> str:
    return f"weight:{name}"


def input_name(number: int) -> str:
    return f"input:{number}"


def export(call: FlatCall, options: Any) -> Graph:
    # The optimiser finds attention only in the older exporter's graphs, and that exporter does
    # not take every model.
    if options.exporter == "auto" and options.optimize:
        with suppress(Exception):
            return _export(call, options, _torchscript)
    return _export(call, options, _torchscript if options.exporter == "torchscript" else _dynamo)


def _export(call: FlatCall, options: Any, exporter: Callable[..., Any]) -> Graph:
    function, outlines = call.function()
    names = [*map(weight_name, call.weights), *map(input_name, range(len(call.inputs)))]
    with exporting():
        return Graph(exporter(function, call, names, options), outlines[-1])


def _dynamo(function: nn.Module, call: FlatCall, names: list[str], options: Any) -> Any:
    program: Any = torch.onnx.export(
        function,
        call.examples(),
        input_names=names,
        opset_version=options.opset,
        dynamic_shapes=call.dynamic_shapes() if options.dynamic else None,
        dynamo=True,
        verbose=False,
    )
    return program.model_proto


def _torchscript(function: nn.Module, call: FlatCall, names: list[str], options: Any) -> Any:
    # Fusions need to know that two axes are equal, which ONNX says by giving them one name.
    axes = {
        input_name(number): {axis: f"axis{axis}_was{n}" for axis, n in enumerate(tensor.shape)}
        for number, tensor in enumerate(call.inputs)
    }
    buffer: Any = io.BytesIO()
    torch.onnx.export(
        function,
        call.examples(),
        buffer,
        input_names=names,
        opset_version=options.opset or _TORCHSCRIPT_OPSET,
        dynamic_axes=axes if options.dynamic else None,
        dynamo=False,
    )
    return onnx.load_from_string(buffer.getvalue())


def save(graph: Graph, call: FlatCall, path: Path) -> None:
    """With the weights as constants, which is what the runtime folds and fuses."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    weights = {weight_name(name): tensor for name, tensor in call.weights.items()}
    for value in list(model.graph.input):
        if value.name in weights:
            array = weights[value.name].detach().cpu().numpy()
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
            model.graph.input.remove(value)
    # One file holds at most 2 GB.
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")


def fuse(source: Path, target: Path, module: nn.Module, options: Any, *, gpu: bool) -> list[str]:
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
