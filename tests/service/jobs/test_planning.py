from parity_service.jobs.planning import history_key

from parity.spec.schema import Spec


def key(**spec):
    return history_key([Spec(**spec)], "acme/kernels")


def test_an_unnamed_spec_keeps_the_history_that_release_0_1_gave_it():
    assert key(model="bert-attention") == "08bd11e25a1b26f8"
    own = {"model": {"python": "m.py:f"}, "tolerance": {"rtol": 0.001, "atol": 0.0}}
    assert key(**own, candidate=["sdpa", "k.py:g"]) == "0bcb9a89b7d4702f"


def test_a_later_key_makes_another_history_where_it_is_used():
    changes = [{}, {"effort": "quick"}, {"candidate": {"contract": {"shapes": "fixed"}}}]
    assert len({key(model="bert-attention", **change) for change in changes}) == 3
