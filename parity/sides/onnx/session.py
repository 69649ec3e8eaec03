"""An ONNX Runtime session that takes and returns torch tensors."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import onnx
import onnxruntime
import torch
from torch import Tensor

from parity.core.errors import Refusal, describe
from parity.sides.inner_values import WANTED

_DTYPES = {"float": torch.float32, "double": torch.float64}


class Session:
    def __init__(self, path: Path, device: torch.device, fused: Sequence[str] | None) -> None:
        """`fused` lists the operators that the transformer optimiser made, if it ran."""
        self._path, self._device, self._fused = path, device, fused
        if device.type not in ("cpu", "cuda"):
            raise Refusal(f"ONNX Runtime does not run on {device.type}; give it device: cpu")
        provider = f"{device.type.upper()}ExecutionProvider"
        if provider not in onnxruntime.get_available_providers():
            raise Refusal(
                f"this ONNX Runtime has no {provider}; give the candidate device: cpu, "
                "or install onnxruntime-gpu"
            )
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        settings.log_severity_level = 4  # Its errors are raised as well as logged.
        on_gpu = {"device_id": device.index or 0, "use_tf32": 0} if device.type == "cuda" else {}
        self._open = partial(
            onnxruntime.InferenceSession, providers=[(provider, on_gpu)], enable_fallback=False
        )
        try:
            self._session: Any = self._open(str(path), settings)
        except Exception as error:
            raise Refusal(f"ONNX Runtime cannot load the graph ({describe(error)})") from error
        if provider not in self._session.get_providers():  # It falls back with only a warning.
            raise Refusal(f"ONNX Runtime could not start its {provider}; check its CUDA libraries")
        self.inputs = {value.name: _dtype(value.type) for value in self._session.get_inputs()}
        self.outputs: list[str] = [value.name for value in self._session.get_outputs()]

    def run(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        feed = {
            name: tensors[name].detach().to("cpu", dtype).contiguous().numpy()
            for name, dtype in self.inputs.items()
        }
        for operator in self._fused or ():
            with torch.profiler.record_function(f"onnxruntime::{operator}"):
                pass
        # An optimiser that fused nothing has not been tested, and the report should say so.
        region = "onnxruntime" if self._fused != [] else "onnxruntime, with nothing fused"
        with torch.profiler.record_function(region):
            arrays = self._session.run(None, feed)
        if (wanted := WANTED.get()) is not None:
            wanted |= self._inner_values(feed)
        return [torch.from_numpy(array).to(self._device) for array in arrays]

    def _inner_values(self, feed: dict[str, Any]) -> dict[str, Tensor]:
        """Runs the graph with every value as an output. That stops ONNX Runtime from fusing
        operators, so it serves only to locate a failure that a normal run has shown."""
        model = onnx.load(self._path, load_external_data=False)
        titles = {
            name: f"{name}, from the {node.op_type} node {node.name}".rstrip()
            for node in model.graph.node
            for name in node.output
            if name and node.op_type != "Constant"
        }
        for name in titles.keys() - {output.name for output in model.graph.output}:
            model.graph.output.add(name=name)
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        key = "session.model_external_initializers_file_folder_path"
        settings.add_session_config_entry(key, str(self._path.parent))
        arrays = self._open(model.SerializeToString(), settings).run(list(titles), feed)
        named = feed | dict(zip(titles.values(), arrays, strict=True))
        return {
            name: torch.from_numpy(array)
            for name, array in named.items()
            if isinstance(array, numpy.ndarray) and array.dtype.kind == "f"
        }


def _dtype(written: str) -> torch.dtype:
    name = written.removeprefix("tensor(").removesuffix(")")
    dtype = _DTYPES.get(name) or getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype) or dtype == torch.bfloat16:
        raise Refusal(f"the graph takes a {written}, which cannot be passed to ONNX Runtime here")
    return dtype
