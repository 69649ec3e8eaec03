"""The search makes only valid calls of paged and packed kernels, and still finds their faults."""

import pytest
import torch

import parity
from tests.engine.search.planted import found_by, randn


def attend(q, k, v):
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * q.shape[-1] ** -0.5
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.float()).to(q.dtype)


def paged(query, keys, values, tables, lengths):
    rows = []
    for row, length in enumerate(lengths.tolist()):
        pages = tables[row, : -(-length // keys.shape[1])].long()
        k, v = (cache[pages].flatten(0, 1)[:length] for cache in (keys, values))
        rows.append(attend(query[row : row + 1], k, v))
    return torch.cat(rows)


def paged_kernel(*, most=None, clears=True):
    @torch.no_grad()
    def kernel(query, keys, values, tables, lengths):
        out = torch.empty_like(query)
        for row, length in enumerate(lengths.clamp(0, most).tolist()):
            pages = tables[row, : -(-length // keys.shape[1])].long()
            k, v = (cache[pages].flatten(0, 1).float() for cache in (keys, values))
            used = torch.arange(len(k)) < length
            scores = torch.einsum("hd,thd->ht", query[row].float(), k) * k.shape[-1] ** -0.5
            weights = scores.masked_fill(~used, -torch.inf).softmax(-1)
            out[row] = torch.einsum(
                "ht,thd->hd", weights, v.where(used[:, None, None], 0) if clears else v
            )
        return out

    return kernel


def inputs(batch=3, longest=10, page=4):
    pages = -(-longest // page)
    lengths = torch.cat([torch.tensor([longest]), torch.randint(1, longest + 1, (batch - 1,))])
    caches = (torch.randn(batch * pages + 2, page, 2, 16).bfloat16() for _ in range(2))
    tables = torch.randperm(batch * pages).view(batch, pages)
    return torch.randn(batch, 2, 16).bfloat16(), *caches, tables.int(), lengths.int()


def test_nan_in_the_rest_of_a_page():
    torch.manual_seed(0)
    case = found_by("unread", paged, lambda wrong: paged_kernel(clears=not wrong), inputs())
    assert "keys and values" in case.trigger


def test_a_table_holds_real_values_in_the_rows_that_no_index_names():
    def one_hot(ids, table):
        return torch.nn.functional.one_hot(ids, len(table)).to(table.dtype) @ table

    parity.assert_parity(
        lambda ids, table: table[ids], one_hot, (torch.tensor([3, 1, 4]), randn(9, 8))
    )


def test_a_page_size_that_the_reference_holds_as_a_constant():
    def reference(cache, slots):
        return torch.stack([cache[slot // 4, slot % 4] for slot in slots.tolist()])

    def kernel(cache, slots):
        return cache.flatten(0, 1)[slots]

    parity.assert_parity(reference, kernel, (randn(6, 4, 2, 8), torch.tensor([3, 17, 8, 22, 5])))


def spans(cu_q, cu_k):
    return zip(cu_q.tolist(), cu_q.tolist()[1:], cu_k.tolist(), cu_k.tolist()[1:], strict=False)


def test_packed_sequences_with_fewer_queries_than_keys():
    def reference(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q):
        every = spans(cu_seqlens_q, cu_seqlens_k)
        return torch.cat([attend(q[a:b], k[c:d], v[c:d]) for a, b, c, d in every])

    def make(wrong):
        @torch.no_grad()
        def kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q):
            out = torch.empty_like(q)
            for a, b, c, d in spans(cu_seqlens_q, cu_seqlens_k):
                b, d = min(b, a + max_seqlen_q), min(d, c + 32) if wrong else d
                out[a:b] = attend(q[a:b], k[c:d], v[c:d])
            return out

        return kernel

    edges = (torch.tensor(each, dtype=torch.int32) for each in ([0, 1, 5, 6], [0, 3, 11, 17]))
    tensors = (randn(size, 2, 16, seed=seed).bfloat16() for seed, size in enumerate((6, 17, 17)))
    found_by("lengths", reference, make, (*tensors, *edges, 4), diagnose=False)


@pytest.mark.parametrize("skips", [True, False])
def test_a_slot_of_minus_one_is_tried_only_if_the_reference_treats_it_specially(skips):
    def reference(key, cache, slots):
        for row, slot in enumerate(slots.tolist()):
            if slot >= 0 or not skips:
                cache[slot // cache.shape[1], slot % cache.shape[1]] = key[row]

    def make(wrong):
        @torch.no_grad()
        def kernel(key, cache, slots):
            keep = (slots >= 0) | wrong
            cache.view(-1, cache.shape[-1]).index_put_((slots[keep].abs(),), key[keep])

        return kernel

    args = randn(5, 16), randn(6, 4, 16, seed=1), torch.tensor([3, 17, 8, 9, 21])
    if skips:
        case = found_by("integers", reference, make, args)
        assert case.trigger == "when slots holds -1"
        assert not case.findings
    else:
        parity.assert_parity(reference, make(True), args)


def test_a_function_of_sizes_passes_with_no_other_change_of_shape_or_index():
    case = parity.assert_parity(paged, paged_kernel(), inputs).cases[0]
    statuses = {probe.name: probe.status for probe in case.probes}
    assert statuses["parameters"] == "pass"
    assert {statuses[name] for name in ("lengths", "widths", "integers")} == {"not_applicable"}


@pytest.mark.parametrize(
    ("most", "trigger"),
    [
        (64, "only when longest is above 64, as in inputs(batch=1, longest=65, page=1)"),
        (5, "with inputs(batch=1, longest=6, page=1)"),
    ],
)
def test_a_failure_names_its_parameters_shrunk(most, trigger):
    assert parity.compare(paged, paged_kernel(most=most), inputs).cases[0].trigger == trigger


def test_a_parameter_in_vary_takes_only_the_listed_values(compare):
    def kernel(query, keys, *rest):
        return paged_kernel()(query, keys, *rest) * (1 if keys.shape[1] in (4, 16) else 2)

    parity.assert_parity(paged, kernel, inputs, vary={"page": [4, 16]})
    assert "page=32" in compare(paged, kernel, inputs, vary={"page": [16, 32]}).cases[0].trigger


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": lambda batch: None}, "batch has no default"),
        ({"args": lambda batch=0: 1 / batch}, r"args\(batch=0\) raised ZeroDivisionError"),
        ({"args": inputs, "vary": {"pages": [1]}}, "Did you mean 'page'"),
        ({"args": inputs, "vary": {"page": []}}, "vary"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(parity.SpecError, match=message):
        parity.compare(paged, paged_kernel(), **options)


def test_the_candidates_loops_bound_the_sizes(compare):
    largest = []

    def slow(x):
        largest.append(len(x))
        for _ in range(200 * len(x) ** 2):
            abs(0)
        return x * 2

    assert compare(lambda x: x + x, slow, lambda rows=4: torch.randn(rows, 8)).verdict == "pass"
    assert 4 < max(largest) < 129


def test_a_trial_that_runs_out_of_memory_is_a_gap(compare):
    def hungry(x):
        return torch.empty(2**60) if len(x) > 100 else x * 2

    case = compare(lambda x: x + x, hungry, randn(4, 8)).cases[0]
    assert case.verdict == "pass"
    assert case.coverage.not_checked["part of the probe lengths"] == "it ran out of memory"


def test_inputs_that_meet_in_an_output_filled_in_place_get_other_sizes():
    def make(wrong):
        def kernel(q, v):
            out = torch.zeros_like(v)
            out[:] = q.sum(-1, keepdim=True) * v / (v if wrong else q).shape[-1]
            return out

        return kernel

    found_by("widths", make(False), make, (randn(4, 16), randn(4, 16, seed=1)), diagnose=False)
