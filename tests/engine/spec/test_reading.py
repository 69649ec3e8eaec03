import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parity
from parity.report.assembly import resolved
from parity.spec.cases import expand
from parity.spec.loading import load_specs, parse_specs, specs_from_data
from parity.spec.paths import local_paths
from parity.spec.reader import read_documents

CLEAN = """\
name: café
model: bert-attention
candidate: {name: fused, config: {layer_norm_eps: 0.00001}}
dtype: float16
checks: [forward, backward]
"""
AS_JSON = json.dumps(parse_specs(CLEAN)[0].to_data(), indent="\t")


def meaning(content):
    return [
        (
            c.name,
            c.family.name,
            c.spec.dtype,
            c.candidate.label,
            c.candidate.spec.config,
            [*c.checks],
        )
        for c in expand(parse_specs(content))
    ]


@pytest.mark.parametrize(
    "content",
    [
        *(
            (mark + CLEAN).encode(name)
            for name in ("utf-8", "utf-16-be", "utf-16-le", "utf-32-be", "utf-32-le")
            for mark in ("", "\ufeff")
        ),
        CLEAN.replace("\n", "\r\n"),
        "# ours\n---\n" + CLEAN.replace("float16", "float16  # small") + "...\n",
        CLEAN.replace("0.00001", "1e-5"),
        *(CLEAN.replace("float16", name) for name in ("fp16", "torch.float16", "Half")),
        CLEAN.replace("bert-attention", "BERT_Attention").replace("fused", "Fused"),
        CLEAN.replace("dtype", "DType").replace("[forward, backward]", "Forward, backward"),
        CLEAN.replace("dtype: float16", "dtype:\tfloat16\t# small"),
        AS_JSON,
        f"[{AS_JSON}]",
        "// ours\n" + AS_JSON.replace("{", "{ /* all */ // of it\n", 1),
        AS_JSON[:-2] + ",\n}",
    ],
)
def test_a_spec_as_people_save_it_reads_like_a_clean_one(content):
    assert meaning(content) == meaning(CLEAN)


@pytest.mark.parametrize("header", ["", "%YAML 1.1\n---\n"])
@pytest.mark.parametrize(
    ("written", "value"),
    [
        *{"yes": True, "On": True, "no": False, "OFF": False}.items(),
        *{"010": 10, "1_000": 1000, "1e-5": 1e-5, ".5": 0.5, "1.": 1.0, ".5e3": 500.0}.items(),
        *((text, text) for text in ("y", "n", "0x10", "0o7", "1:30", "1_0.5", "2024-01-02", "=")),
        *((text, text) for text in ("port.py:build", "cuda:0")),
    ],
)
def test_a_scalar_means_the_same_in_block_and_flow_style(header, written, value):
    """YAML versions and parsers disagree on each of these, and saved specs rely on them."""
    (data,) = read_documents(f"{header}block: {written}\nflow: [{written}]")
    assert repr(data) == repr({"block": value, "flow": [value]})


def test_off_and_no_are_booleans_in_probes_and_in_a_matrix():
    (spec,) = parse_specs("model: sdpa\nprobes: off\nmatrix: {inputs.causal: [yes, no]}")
    assert (spec.probes, spec.matrix) == ("none", {"inputs.causal": [True, False]})


def test_a_spec_may_merge_several_anchors_and_override_their_keys():
    text = "- &a {seed: 1}\n- &b {name: b, mode: eval}\n- {<<: [*a, *b], name: c}"
    assert read_documents(text)[2] == {"seed": 1, "name": "c", "mode": "eval"}


def test_a_pasted_config_json_is_a_spec():
    (case,) = expand(parse_specs('{"model_type": "gpt2", "n_embd": 48, "architectures": ["X"]}'))
    assert (case.family.name, case.config.n_embd) == ("gpt2-lm", 48)


@pytest.mark.parametrize(
    ("text", "field", "message"),
    [
        ("modle: sdpa", "modle", "Did you mean 'model'?"),
        ("name: x", "model", "required"),
        ("model: gpt-2-lm", "model", "Did you mean 'gpt2-lm'?"),
        ("{model: bert-attention, candidate: fsued}", "candidate", "Did you mean 'fused'?"),
        ("{model: sdpa, candidate: {nmae: flash}}", "candidate.nmae", "Did you mean 'name'?"),
        ("{model: bert-attention, config: {hiden_size: 8}}", "config.hiden_size", "'hidden_size'"),
        (
            "{model: bert-attention, config: {hidden_size: 64, num_attention_heads: 5}}",
            "config.num_attention_heads",
            "5 does not divide hidden_size 64. Set num_attention_heads to 4",
        ),
        ("{model: sdpa, inputs: {batch: 0}}", "inputs.batch", "Got 0"),
        ("{model: sdpa, inputs: {seq_len: true}}", "inputs.seq_len", "a number is needed"),
        ("{model: sdpa, dtype: float61}", "dtype", "Did you mean 'float"),
        ("{model: sdpa, device: cdua}", "device", "Did you mean 'cuda'?"),
        ("{model: sdpa, device: cuda0}", "device", "Did you mean 'cuda'?"),
        ("{model: sdpa, device: 'cpu:1'}", "device", "'cpu:1'"),
        ("{model: sdpa, checks: [backwards]}", "checks", "Did you mean 'backward'?"),
        ("{model: sdpa, checks: [decode]}", "checks", "sdpa has no decode check"),
        ("{model: sdpa, checks: []}", "checks", "empty"),
        ("{model: sdpa, probes: [strides]}", "probes", "Did you mean 'strided'?"),
        ("{model: sdpa, tolerance: {rtol: 1e-3}}", "tolerance", "Set atol too"),
        ("{model: sdpa, tolerance: {rtol: -1, atol: 0}}", "tolerance.rtol", "Got -1"),
        ("{model: sdpa, tolerance: 1e-3}", "tolerance", "{rtol:"),
        ("{model: sdpa, pretrained: gpt2}", "pretrained", "cannot load"),
        ("{model: sdpa, matrix: {seq_len: [1]}}", "matrix.seq_len", "inputs.seq_len"),
        ("{model: sdpa, matrix: {dtype: []}}", "matrix.dtype", "empty"),
        ("{model: sdpa, candidate: {python: port.py}}", "candidate.python", "file.py:function"),
        ("{model: sdpa, candidate: {optimizer: {lr: 1}}}", "candidate.optimizer", "training"),
        ("[{model: sdpa}, {model: sdpa, seed: x}]", "[1].seed", "Got 'x'"),
        ("model: sdpa\nmodel: sdpa", "", "given twice (line 2)"),
        ("model: sdpa\ninputs:\n\tbatch: 1", "", "spaces, not tabs"),
        ("- &a {model: sdpa}\n- {<<: *a, seed: 1, seed: 2}", "", "'seed' is given twice"),
        (b"\xef\xbb\xbfmodel: sdpa\n\xe9: 1", "", "Line 2 is not valid UTF-8."),
        ("```yaml\nmodel: sdpa\n```", "", "Remove the lines of backticks"),
        ("model: sdpa\nconfig:\n\xa0\xa0seed: 1", "", "Line 3 has a no-break space"),
        ("model:\xa0sdpa", "", "Line 1 has a no-break space"),
        ("# nothing", "", "empty"),
        ("name: café".encode("cp1252"), "", "Save the file as UTF-8"),
    ],
)
def test_a_wrong_spec_names_the_field_the_value_and_the_fix(text, field, message):
    with pytest.raises(parity.SpecError) as raised:
        parse_specs(text)
    assert raised.value.problems[0].field == field
    assert message in raised.value.problems[0].message


def test_an_absent_device_is_refused_with_those_present():
    with pytest.raises(parity.SpecError, match=r"candidate.device: .* 'cuda:63'.*cpu"):
        parity.run({"model": "sdpa", "candidate": {"device": "cuda:63"}})


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    "text",
    [
        LAUGHS,
        "[" * 100_000,
        "- " * 100_000,
        "a:\n" + "- x\n" * 500_000,
        "a: &a [*a]",
        "#" * 3_000_000,
        json.dumps({"model": "sdpa", "matrix": {f"config.{n}": [1, 2, 3] for n in range(60)}}),
    ],
    ids=["aliases", "JSON nesting", "YAML nesting", "values", "recursion", "bytes", "cases"],
)
def test_a_spec_past_a_limit_is_refused_by_its_name(text):
    with pytest.raises(parity.SpecError, match="limit"):
        parse_specs(text)


def test_a_sweep_expands_in_order_and_candidates_share_a_group():
    cases = expand(
        parse_specs(
            "model: gpt2-lm\ncandidate: [optimized, sdpa]\nchecks: [training]\n"
            "matrix: {inputs.seq_len: [4, 8], checks.training.steps: [2]}"
        )
    )
    assert [(c.inputs.seq_len, c.candidate.label, c.group) for c in cases] == [
        (4, "optimized", 0),
        (4, "sdpa", 0),
        (8, "optimized", 1),
        (8, "sdpa", 1),
    ]
    assert cases[0].checks["training"].steps == 2


def test_the_resolved_spec_runs_the_same_cases():
    specs = parse_specs("model: GPT2_LM\nmatrix: {dtype: [fp16, bf16]}\n---\nmodel: sdpa")
    again = specs_from_data(resolved(specs))
    assert resolved(specs)[0]["candidate"]["name"] == "optimized"
    assert [c.name for c in expand(again)] == [c.name for c in expand(specs)]


def test_paths_start_from_the_specs_file_wherever_they_are_written(tmp_path):
    (tmp_path / "port.py").touch()
    (tmp_path / "spec.yaml").write_text(
        "- {model: sdpa, candidate: {python: 'port.py:a'}}\n"
        "- {model: sdpa, matrix: {candidate: ['port.py:b', {Python: 'port.py:c'}]}}\n"
        "- {model: sdpa, matrix: {candidate.python: ['port.py:d']}}\n"
    )
    found = local_paths(load_specs(tmp_path / "spec.yaml"), tmp_path)
    assert [path.text for path in found] == [f"{tmp_path}/port.py:{name}" for name in "abcd"]
    (tmp_path / "port.py").unlink()
    with pytest.raises(parity.SpecError, match="There is nothing at"):
        load_specs(tmp_path / "spec.yaml")


WORDS = st.sampled_from(
    [
        *parity.Spec.model_fields,
        *("sdpa", "gpt2-lm", "python", "a.py:f", "options", "rtol", "atol", "training", "batch"),
        *(
            "inputs.batch",
            "candidate.name",
            "checks.speed.repeats",
            "weights",
            "bundle",
            "min_top1",
        ),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)
fuzzed = settings(max_examples=400, derandomize=True, deadline=None, database=None)


@fuzzed
@given(st.dictionaries(WORDS, VALUES, max_size=2))
def test_any_data_is_read_whole_or_refused_without_a_traceback(data):
    with suppress(parity.SpecError):
        specs = parse_specs(json.dumps({"model": "gpt2-lm", **data}))
        stored = json.dumps([spec.to_data() for spec in specs], allow_nan=False)
        assert len(expand(parse_specs(stored))) == len(expand(specs))


@fuzzed
@given(st.binary(max_size=30) | st.text("model:sdpa {}[],&*!<-#'\"\n\t?|>%1e.", max_size=30))
def test_any_text_is_read_or_refused_with_a_message(content):
    try:
        assert parse_specs(content)
    except parity.SpecError as error:
        assert str(error)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.sets(st.integers(0, 14)))
def test_some_cases_of_a_job_are_what_they_are_in_the_whole(only):
    specs = specs_from_data(
        [
            {"model": "sdpa", "candidate": ["chunked", "flash"], "matrix": {"seed": [0, 1, 2]}},
            {
                "model": "bert-attention",
                "matrix": {"Candidate": ["fused", ["fused", "sdpa"]], "seed": [0, 1]},
            },
        ]
    )

    def facts(cases):
        return [(case.index, case.name, case.spec) for case in cases]

    assert facts(expand(specs, only)) == facts(c for c in expand(specs) if c.index in only)


def test_a_matrix_replaces_an_option_that_the_candidate_sets():
    side = {"name": "compile", "backend": "inductor"}
    spec = parity.Spec(model="gpt2-lm", candidate=side, matrix={"candidate.backend": ["eager"]})
    assert expand([spec])[0].candidate.options.backend == "eager"
