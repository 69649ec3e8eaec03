"""Has a session give every value of its graph. That stops ONNX Runtime from fusing operators, so
it serves only to place a failure that a plain run has shown."""

from pathlib import Path


def with_all_outputs(path: Path) -> tuple[bytes, dict[str, str]]:
    """The graph with each value an output, and by each one's name, what to call it."""
    import onnx

    model = onnx.load(path, load_external_data=False)
    titles = {
        name: f"{name}, from the {node.op_type} node {node.name}".rstrip()
        for node in model.graph.node
        for name in node.output
        if name and node.op_type != "Constant"
    }
    for name in titles.keys() - {output.name for output in model.graph.output}:
        model.graph.output.add(name=name)
    return model.SerializeToString(), titles
