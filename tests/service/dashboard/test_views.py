"""The layouts and charts, on data that no healthy run would give."""

import itertools
import math
import re

from hypothesis import example, given, settings
from hypothesis import strategies as st
from parity_service.dashboard.charts import difference, ratios
from parity_service.dashboard.charts.plot import MAX_MARKS, RatioAxis
from parity_service.dashboard.export import standalone_page
from parity_service.dashboard.views.cases import case_row, findings, headline_case
from parity_service.dashboard.views.log import last_lines
from parity_service.dashboard.views.sweep import grids
from parity_service.dashboard.views.tensors import module_tree

from parity.report.diagnosis import Diagnosis
from parity.report.tensors import HeatMap, Histogram
from tests.service.dashboard.reports import HOSTILE, case, full_case, report

quick = settings(max_examples=15, deadline=None, derandomize=True, database=None)


def modules(**by_name):
    calls = [{"name": name, "relative": 0, "ratio": ratio} for name, ratio in by_name.items()]
    return {"modules": calls}


@quick
@given(st.floats())
@example(math.nan)
@example(math.inf)
@example(-math.inf)
@example(0.0)
@example(5e-324)
@example(1.7e308)
def test_any_figure_can_be_drawn(number):
    text = standalone_page(report(full_case(HOSTILE, number)))
    assert not re.search(r'\b(c?[xy][12]?|width|height|points)="[^"]*(nan|inf)', text)
    assert "<script" not in text and "<img" not in text


@given(st.lists(st.floats(min_value=0) | st.just(math.nan), min_size=1))
@quick
def test_a_mark_is_on_its_side_of_the_limit(values):
    axis = RatioAxis(values, 190)
    for value in values:
        assert 0 <= axis.y(value) <= 190
        assert axis.y(value) >= axis.y(1) if value <= 1 else axis.y(value) <= axis.y(1)


def test_a_lone_spike_survives_among_thousands_of_modules():
    profile = modules(**{f"m{n}": 0.01 for n in range(5000)} | {"m1234": 30, "m4321": math.nan})
    plot = ratios.module_profile(Diagnosis(module="m1234", **profile))
    assert len(plot.marks) <= MAX_MARKS
    assert [m.title.split()[0] for m in plot.marks if m.kind == "fail"] == ["m1234", "m4321"]
    assert [flag.text for flag in plot.flags] == ["m1234"]


def test_a_branch_shows_its_worst_child_and_opens_at_the_culprit():
    profile = modules(**{"h.0.attn": 0.1, "h.1.attn": 40, "h.1": 3, "head": math.nan})
    tree = module_tree(Diagnosis(module="h.1.attn", **profile))
    layers = tree.children["h"].children.values()
    assert [(layer.ratio, layer.holds_culprit) for layer in layers] == [(0.1, False), (40, True)]
    assert math.isnan(tree.ratio)


def test_a_branch_with_a_fault_of_its_own_below_it_is_not_called_downstream():
    own = {"first": 40, "second.act": 30, "second": 0, "third.act": 0, "third": 0}
    calls = [{"name": n, "relative": 0, "ratio": 40, "own_ratio": r} for n, r in own.items()]
    failed = case(ratio=40, diagnosis={"module": "first", "modules": calls})
    text = standalone_page(report(failed))
    assert re.findall(r'<code>(\w+)</code><span class="label">downstream', text) == ["third", "act"]


def test_a_margin_that_no_listed_tensor_has_names_its_probe():
    probes = [{"name": "lengths", "status": "pass", "ratio": 0.4}]
    for ratio, named in ((0.1, True), (0.4, False)):
        passed = case(ratio=ratio, probes=probes, coverage={"margin": 0.4, "closest": "output"})
        assert ("under the probe <code>lengths" in standalone_page(report(passed))) == named


def test_the_heat_maps_scale_is_fixed_by_the_limit():
    def cells(line, limit=2):
        source = HeatMap(
            rows="", columns="", row_count=1, column_count=64, cells=[line], limit=limit
        )
        return [(cell.kind, cell.over) for cell in difference.heat_map(source).cells]

    assert cells([0, 0.01, 2, 2.1, 1e9, math.nan, math.inf, None]) == [
        ("equal", False),
        ("level0", False),
        ("level2", False),
        ("level3", True),
        ("level5", True),
        ("nan", False),
        ("nan", False),
        ("masked", False),
    ]
    assert cells([0.01]) == [("level0", False)]
    assert cells([1e-9], limit=0) == [("level5", True)]
    assert cells([1e-9, 1], limit=math.nan) == [("faint", False), ("strong", False)]


def test_the_histogram_shows_one_element_beside_millions():
    source = Histogram(lowest_exponent=-9, counts=[10**7, 0, 0, 0, 1], equal=0, non_finite=2)
    chart = difference.histogram(source, 3e-7)
    bulk, lone, broken = chart.bars
    assert (bulk.kind, lone.kind, broken.kind) == ("under", "over", "nan")
    assert bulk.x < chart.limit < lone.x and lone.height > 3


@quick
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4))
def test_each_case_lies_in_the_grid_under_its_own_values(lengths):
    axes, first = list("abcd")[: len(lengths)], case_row(case())
    rows = [
        first.model_copy(update={"index": index, "parameters": dict(zip(axes, at, strict=True))})
        for index, at in enumerate(itertools.product(*map(range, lengths)))
    ]
    (grid,) = grids(rows)
    headers = [[value for value, span in line for _ in range(span)] for line in grid.headers]
    seen = []
    for place, cells in grid.rows:
        for column, (row,) in enumerate(cells):
            values = [*place, *(line[column] for line in headers)]
            labels = dict(zip(grid.down + grid.across, map(int, values), strict=True))
            assert labels == row.parameters
            seen.append(row.index)
    assert sorted(seen) == list(range(len(rows)))


def test_cases_that_start_at_one_module_are_one_finding():
    members = [case(), case(ratio=9), case(ratio=2, module="a"), case(ratio=5, module="a")]
    rows = [case_row(each) for each in report(*members, case(ratio=3, module="")).cases]
    groups = [(group.module, len(group.cases), group.margin) for group in findings(rows)]
    assert groups == [("a", 2, 5), ("", 1, 3), (None, 1, 9)]
    assert headline_case(rows).index == 2


def test_the_file_of_a_large_sweep_is_bounded_and_lists_every_case():
    members = [full_case(f"case {number}") for number in range(200)]
    text = standalone_page(report(*members))
    assert text.count("<article") == 12 and "case 199" in text


def test_a_log_loses_its_terminal_codes():
    lines = last_lines("early\n10%\r100%\r\n\x1b[31mValueError\x1b[0m: no\n", 2)
    assert [(each.number, each.text, each.trouble) for each in lines] == [
        (2, "100%", False),
        (3, "ValueError: no", True),
    ]
