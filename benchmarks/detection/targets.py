"""A function for each candidate, since a spec names one as `file.py:function`."""

from functools import partial
from itertools import product

from benchmarks.detection.cases import CONDITIONS, VARIED, candidate_of, target_name
from benchmarks.detection.catalogue import CATALOGUE
from benchmarks.detection.entries import DTYPES

globals().update(
    {
        target_name(*case): partial(candidate_of, *case)
        for case in product(CATALOGUE.values(), DTYPES, CONDITIONS + VARIED)
    }
)
