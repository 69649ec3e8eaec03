import torch
import torch.nn.functional as F

from tests.engine.search.planted import found_by, randn, with_backward


def test_positions_that_wrap():
    def kernel(fault):
        return lambda x, positions: x * (positions % 1024 if fault else positions).cos()[:, None]

    case = found_by("integers", kernel(False), kernel, (randn(12, 8), torch.arange(12)))
    assert "when positions is large" in case.summary
    assert case.diagnosis.cause == "positions wraps around at 1024"


def test_an_index_that_repeats_in_backward():
    def kernel(fault):
        def backward(upstream, table, ids):
            return torch.zeros_like(table).index_put((ids,), upstream, not fault), None

        return with_backward(lambda table, ids: table[ids], backward)

    args = randn(40, 8), torch.tensor([3, 17, 5, 30, 22, 9, 11])
    case = found_by("integers", lambda table, ids: table[ids], kernel, args)
    assert case.diagnosis.cause_kind == "repeated-indices"


def test_an_empty_group():
    def kernel(fault):
        def run(x, weights, counts):
            groups = [rows for rows in x.split(counts.tolist()) if len(rows) or not fault]
            return torch.cat([rows @ weights[at] for at, rows in enumerate(groups)])

        return run

    args = randn(20, 8), randn(4, 8, 6), torch.tensor([5, 7, 2, 6])
    case = found_by("integers", kernel(False), kernel, args, diagnose=False)
    assert "when a group in counts is empty" in case.summary


def test_ignored_targets_that_are_counted():
    def kernel(fault):
        def loss(logits, targets):
            count = len(targets) if fault else (targets >= 0).sum()
            return F.cross_entropy(logits, targets, reduction="sum") / count

        return loss

    args = randn(12, 10), torch.arange(12) * 7 % 10
    found_by("integers", lambda logits, targets: F.cross_entropy(logits, targets), kernel, args)


def attend(x, mask):
    return (x @ x.mT / 3).masked_fill(~mask[:, None], -1e30).softmax(-1) @ x


def test_a_mask_that_is_read_as_a_length():
    def kernel(fault):
        return lambda x, mask: attend(
            x, mask.byte().sort(descending=True)[0].bool() if fault else mask
        )

    mask = torch.arange(12) < torch.tensor([[12], [8]])
    case = found_by("padding", attend, kernel, (randn(2, 12, 8), mask))
    assert "when mask has left padding and holes" in case.summary
    assert case.diagnosis.cause_kind == "mask-misread"


def test_a_sample_of_length_zero():
    def kernel(fault):
        def pool(x, lengths):
            kept = torch.arange(x.shape[1]) < lengths.clamp(min=int(fault))[:, None]
            return (x * kept[..., None]).sum(1) + 1

        return pool

    case = found_by("integers", kernel(False), kernel, (randn(3, 10, 4), torch.tensor([9, 4, 6])))
    assert "when one of lengths is 0" in case.summary


def test_the_one_int8_that_cannot_be_negated():
    def kernel(fault):
        return lambda codes, x: -(-codes if fault else -codes.int()).int() * x

    codes = (randn(4, 16) * 40).clamp(-127, 127).to(torch.int8)
    found_by("integers", lambda codes, x: codes * x, kernel, (codes, randn(4, 16)), diagnose=False)


def test_slots_of_a_cache_that_are_taken_to_be_consecutive():
    def kernel(fault):
        def write(cache, new, cache_position):
            slots = cache_position[0] + torch.arange(new.shape[1]) if fault else cache_position
            return cache.index_copy(1, slots % cache.shape[1], new)

        return write

    args = randn(2, 12, 8), randn(2, 3, 8), torch.tensor([4, 5, 6])
    found_by("integers", kernel(False), kernel, args, diagnose=False)


def test_indices_that_are_rounded_below_the_last_one_that_raises():
    def kernel(fault):
        return lambda table, ids: table[ids.bfloat16().long() if fault else ids]

    args = randn(1000, 8), torch.tensor([[3, 17, 5, 90], [22, 9, 11, 3]])
    found_by("integers", kernel(False), kernel, args, diagnose=False)
