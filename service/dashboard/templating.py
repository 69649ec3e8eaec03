"""The Jinja environment. It escapes everything, and an undefined name is an error."""

import json
import math
import secrets
from functools import cache, partial
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from parity import __version__
from parity.report import advice, figures, mismatch, reach, summary
from parity.report.accepting import described
from parity.report.diagnosis import NOTHING_SMALLER

from . import wording
from .charts import curves, difference, ratios, values
from .views import cases, differences, model_map, sweep, tensors

STATIC = Path(__file__).with_name("static")


def as_yaml(data: Any) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)


@cache
def environment(root: str = "") -> Environment:
    """`root` is the path prefix under which a proxy serves the dashboard."""
    jinja = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    jinja.filters.update(
        age=wording.age,
        both_values=wording.both_values,
        duration=wording.duration,
        figure=wording.figure,
        grouped="{:,}".format,
        in_words=mismatch.mismatch,
        sentence=figures.sentence,
        plural=figures.plural,
        quoted=partial(json.dumps, ensure_ascii=False),
        scientific=wording.scientific,
        severity=wording.severity,
        side=wording.side,
        size=figures.size,
        tensor_title=mismatch.tensor_title,
        times=wording.times,
        yaml=as_yaml,
    )
    jinja.tests["finite"] = math.isfinite
    jinja.globals.update(
        root=root,
        version=__version__,
        ABSENT=wording.ABSENT,
        KINDS=wording.KINDS,
        MARKS=model_map.MARKS,
        NO_BRANCH=wording.NO_BRANCH,
        NOTHING_SMALLER=NOTHING_SMALLER,
        SYMBOLS=wording.SYMBOLS,
        worst_first=cases.worst_first,
        VERDICTS=cases.VERDICTS,
        count_verdicts=cases.count_verdicts,
        curves=curves,
        described=described,
        difference=difference,
        ratios=ratios,
        three_pictures=values.three_pictures,
        between_sides=differences.between_sides,
        flattened=differences.flattened,
        findings=cases.findings,
        further_gaps=model_map.further_gaps,
        grids=sweep.grids,
        counted=mismatch.counted,
        headline_tensor=tensors.headline_tensor,
        misses_only_a_budget=summary.misses_only_a_budget,
        model_map=model_map.model_map,
        random_token=secrets.token_hex,
        next_step=advice.next_step,
        reach=reach,
        module_tree=tensors.module_tree,
        ordered=tensors.ordered,
        partial=partial,
    )
    return jinja
