"""Specs within the limit on size that take much work to check, each with the API's answer."""

import json

_LABELS = {
    "id2label": {str(n): f"a label of some length {n}" for n in range(21_000)},
    "label2id": {f"a label of some length {n}": n for n in range(21_000)},
}
_VIT = {"model": "hf", "config": {"model_type": "vit", **_LABELS}, "size": "tiny"}
_BERT = {"model": "bert-attention"}


def _seeds(count):
    return {"seed": list(range(count))}


def _aliases(key):
    return f"model: hf\nconfig: {{model_type: vit, a: &a {'x' * 500_000}}}\n{key}: [{'*a,' * 200}]"


_SPECS = {
    "21,000 labels over 200 seeds": (202, _VIT | {"matrix": _seeds(200)}),
    "21,000 labels over 5,000 seeds": (202, _VIT | {"matrix": _seeds(5000)}),
    "21,000 labels in two variants": (
        202,
        _VIT | {"matrix": {"config.hidden_act": ["gelu", "relu"], **_seeds(100)}},
    ),
    "21,000 labels in 200 variants": (422, _VIT | {"matrix": {"config.x": list(range(200))}}),
    "21,000 labels under 200 overrides": (
        422,
        _VIT | {"candidate": [{"config": {"x": n}} for n in range(200)]},
    ),
    "21,000 labels in each case's name": (
        422,
        {"model": "hf", "matrix": {"config": [_VIT["config"]], **_seeds(200)}},
    ),
    "21,000 labels as YAML": (
        202,
        "model: hf\nconfig:\n  model_type: vit\n"
        + "".join(
            f"  {name}:\n" + "".join(f"    {key}: {value}\n" for key, value in table.items())
            for name, table in _LABELS.items()
        ),
    ),
    "200 aliases of 500 kB": (422, _aliases("matrix:\n  config.b")),
    "5,000 seeds": (202, _BERT | {"matrix": _seeds(5000)}),
    "5,000 configs": (202, _BERT | {"matrix": {"config.layer_norm_eps": list(range(1, 5001))}}),
    "5,000 candidates": (
        202,
        _BERT | {"candidate": [{"config": {"layer_norm_eps": n}} for n in range(1, 5001)]},
    ),
    "5,000 specs": (202, [_BERT] * 5000),
    "60,000 specs": (422, [_BERT] * 60_000),
    "150,000 candidates": (422, _BERT | {"candidate": ["fused"] * 150_000}),
    "90,000 unknown keys": (422, _BERT | {f"key{n}": 1 for n in range(90_000)}),
    "150,000 checks": (422, _BERT | {"checks": ["forward"] * 150_000, "matrix": _seeds(5000)}),
    "90,000 renamed weights": (
        422,
        _BERT
        | {"candidate": {"weights": {f"w{n}": "a" for n in range(90_000)}}, "matrix": _seeds(5000)},
    ),
    "60,000 axes": (422, _BERT | {"matrix": {f"config.k{n}": [1] for n in range(60_000)}}),
    "60,000 axes of two": (422, _BERT | {"matrix": {f"k{n}": [1, 2] for n in range(45_000)}}),
    "two million line breaks": (422, "\n" * 2_000_000 + "\xa0"),
    "a key with 5,000 dots": (422, _BERT | {"matrix": {"config" + ".a" * 5000: [1]}}),
    "a width of 10^400": (
        422,
        {"model": "hf", "config": {"model_type": "llama", "hidden_size": 10**400}},
    ),
}
LARGE_SPECS = {
    name: (status, spec if isinstance(spec, str) else json.dumps(spec, separators=",:"))
    for name, (status, spec) in _SPECS.items()
}
