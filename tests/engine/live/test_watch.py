import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import parity


class Gate(nn.Module):
    """SiLU, with a backward of its own."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(x)
            ctx.factor = factor
            return nn.functional.silu(x)

        @staticmethod
        def backward(ctx, upstream):
            (x,) = ctx.saved_tensors
            s = x.float().sigmoid()
            return (upstream * s * (1 + x * (1 - s)) * ctx.factor).to(x.dtype), None

    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return self.Function.apply(x, self.factor)


def sides(gate):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.BatchNorm1d(16), nn.Linear(16, 8))
    model = copy.deepcopy(reference)
    model[1] = gate
    return reference, model


def train(model, call=None, steps=4):
    """Returns all that a check could have disturbed."""
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (call or model)(torch.randn(6, 8, requires_grad=True)).square().mean().backward()
        optimizer.step()
    gradients = [weight.grad for weight in model.parameters()]
    return [*model.state_dict().values(), *gradients, torch.get_rng_state()]


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def in_autocast(model):
    return torch.autocast("cpu", torch.bfloat16)(model)


WAYS = {
    "plain": lambda model: model,
    "autocast": in_autocast,
    "checkpoint": lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
    "reentrant": lambda model: lambda x: checkpoint(model, x, use_reentrant=True),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.1, "fail")])
def test_chosen_calls_are_checked_and_the_run_stays_the_same(way, factor, verdict):
    (reference, model), (_, unwatched) = sides(Gate(factor)), sides(Gate(factor))
    before = copy.deepcopy(reference.state_dict())
    with parity.watch(reference, model, calls=[0, 3], diagnose=False) as watched:
        state = train(model, WAYS[way](model))
    assert same(state, train(unwatched, WAYS[way](unwatched)))
    assert same(before.values(), reference.state_dict().values())
    cases = watched.report.cases
    assert [(c.name, c.verdict) for c in cases] == [("call 0", verdict), ("call 3", verdict)]
    assert cases[1].candidate.dtype == ("bfloat16" if way == "autocast" else "float32")
    assert vars(model).keys() == vars(unwatched).keys()


def test_a_fault_that_needs_the_weights_of_that_moment():
    class NoBias(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) - self.bias.detach()

    reference, model = sides(nn.SiLU())
    model[2] = NoBias(16)
    with parity.watch(reference, model, calls=[0, 3]) as watched:
        train(model)
    assert [case.verdict for case in watched.report.cases] == ["pass", "fail"]
    assert watched.report.diagnosis.module == "2"


def test_a_function_is_checked_when_it_is_called_through_the_watcher():
    def kernel(x):
        return x.clamp(max=50) * x.sigmoid()

    with parity.watch(nn.functional.silu, kernel, calls=[0, 2], diagnose=False) as watched:
        results = [watched(torch.linspace(-1, top, 20)) for top in (1, 100, 100)]
    assert torch.equal(results[2], kernel(torch.linspace(-1, 100, 20)))
    assert [case.verdict for case in watched.report.cases] == ["pass", "fail"]


def test_with_optimize_the_reference_is_what_runs():
    model, _ = sides(None)
    with parity.watch(model, optimize=lambda m: m.__setitem__(1, Gate(1.1)), calls=2) as watched:
        train(model)
    assert watched.report.diagnosis.module == "1"


def test_a_call_that_never_comes_is_no_pass():
    reference, model = sides(Gate())
    with parity.watch(reference, model, calls=[0, 9]) as watched:
        train(model)
    assert watched.report.verdict == "inconclusive"
    assert "there were 4 calls" in watched.report.summary


def test_a_weight_that_the_reference_cannot_follow_is_no_alarm():
    reference, model = sides(nn.Sequential(Gate(), nn.PReLU(init=1.0)))
    with parity.watch(reference, model, calls=3) as watched:
        train(model)
    assert watched.report.verdict == "inconclusive"
    assert "1.1.weight has been trained" in watched.report.summary


def test_an_optimiser_that_steps_during_backward_is_not_stepped_by_a_check():
    reference, model = sides(Gate())
    steps = []
    model[0].weight.register_post_accumulate_grad_hook(steps.append)
    with parity.watch(reference, model) as watched:
        train(model)
    assert (len(steps), watched.report.verdict) == (4, "pass")


def test_a_check_that_breaks_does_not_stop_the_run():
    _, model = sides(Gate())
    with parity.watch(lambda x: 1 / 0, model, calls=0, checks="decode") as watched:
        train(model)
    assert watched.report.verdict == "error"


@pytest.mark.parametrize(
    ("options", "words"),
    [({"calls": [-1]}, "numbers from 0"), ({"dtyp": 1}, "keywords"), ({"dtype": "int3"}, "dtype")],
)
def test_bad_options_are_refused_before_the_run(options, words):
    with pytest.raises(parity.SpecError, match=words):
        parity.watch(*sides(Gate()), **options)


@pytest.mark.long
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.2, "fail")])
def test_under_trainer_with_lora_autocast_checkpointing_and_accumulation(tmp_path, factor, verdict):
    import peft
    import transformers

    def run(calls):
        transformers.set_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            vocab_size=64, num_hidden_layers=2, initializer_range=0.2, **sizes
        )
        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.1)
        model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
        reference = copy.deepcopy(model)
        reference.set_attn_implementation("eager")
        model.base_model.model.model.layers[1].mlp.act_fn = Gate(factor)
        settings = transformers.TrainingArguments(
            tmp_path,
            max_steps=3,
            learning_rate=1e-2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            bf16=True,
            use_cpu=True,
            report_to=[],
        )
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (16, 12))]
        trainer = transformers.Trainer(model, settings, train_dataset=rows)
        with parity.watch(reference, model, calls=calls) as watched:
            trainer.train()
        return watched.report, [*model.state_dict().values(), torch.get_rng_state()]

    report, state = run([0, 5])
    assert [case.verdict for case in report.cases] == [verdict] * 2, report
    assert report.cases[1].candidate.dtype == "bfloat16"
    assert same(state, run([99])[1])
    if verdict == "fail":
        assert report.diagnosis.module.endswith("layers.1.mlp.act_fn")
