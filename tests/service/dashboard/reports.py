"""Reports made by hand, and a way to store them without a worker."""

import itertools
import math
import secrets

from parity_service.jobs.history import standings
from parity_service.jobs.history.index import index_job
from parity_service.jobs.history.parents import Witness, store_parents
from parity_service.jobs.lifecycle import case_columns, outcome_columns
from parity_service.store.columns import now
from parity_service.store.tables import cases, documents, jobs, logs

from parity.report.assembly import assemble
from parity.report.schema import CaseReport, Environment

#: Would leave an element, an attribute or a comment, in HTML and in SVG.
HOSTILE = (
    "</title></textarea></style>-->\"'><img id=injected src=x><script>alert(1)</script>{{7*7}}"
)


def tensor(name="output", ratio=0.1, **fields):
    return {
        "name": name,
        "kind": "output",
        "verdict": "pass" if ratio <= 1 else "fail",
        "shape": [2, 3],
        "max_abs": ratio * 1e-6,
        "relative": ratio * 1e-7,
        "question": "precision",
        "error": ratio * 1e-6,
        "limit": 1e-6,
        "limit_origin": "set by hand",
        "ratio": ratio,
        **fields,
    }


def case(name="tiny", ratio=0.1, module=None, **fields):
    verdict = "pass" if ratio <= 1 else "fail"
    return CaseReport.model_validate(
        {
            "name": name,
            "model": "bert-attention",
            "verdict": verdict,
            "summary": f"The verdict is {fields.get('verdict', verdict)}.",
            "reference": {"name": "eager"},
            "candidate": {"name": "fused"},
            "tensors": [tensor(ratio=ratio)],
            "coverage": {"compared": 1, "total": 1, "margin": ratio},
            "diagnosis": None if module is None else {"module": module},
            **fields,
        }
    )


def full_case(text="word", number=2.0, **fields):
    """Has every part that a case can have, with `text` for each string and `number` for each
    figure."""
    element = {"index": [0, 1], "reference": number, "candidate": -number}
    detail = {
        "heat_map": {
            "rows": text,
            "columns": text,
            "row_count": 200,
            "column_count": 3,
            "cells": [[number, None, 0.0], [math.nan, 1e-9, 1.0]],
            "limit": number,
        },
        "histogram": {"lowest_exponent": -9, "counts": [1, 0, 3], "equal": 1, "non_finite": 1},
        "worst_elements": [element],
        "window": {
            "first_row": 3,
            "first_column": 0,
            "reference": [[number, None, 0.0]],
            "candidate": [[-number, None, 1.0]],
        },
    }
    words = dict.fromkeys(("dtype", "question", "limit_origin", "probe", "message"), text)
    call = {"name": text, "relative": number, "ratio": number, "own_ratio": number}
    step = {"step": 1, "reference_loss": number, "candidate_loss": 1.0, "ratio": number}
    timing = {"median": 0.0, "lower_quartile": 0.0, "upper_quartile": 0.0}
    tokens = {"positions": 2, "top_token_differs": 1, "mean_kl": number, "max_kl": number}
    top = [(text, number)]
    prediction = {"token": text, "kl": number, "reference": top, "candidate": top}
    sizes = {text: {"output": {"rms": 0.1}}}
    difference = dict.fromkeys(("reason", "cause", "model", "dtype"), text) | {"modules": sizes}
    parting = dict.fromkeys(("before", "reference", "candidate"), text)
    parting |= {"step": 1, "row": 0, "margin": number, "rounding": number}
    parts = {
        "trigger": text,
        "modules": [{"name": f"{text}.0.{text}", "forward": number, "note": text}],
        "summary": text,
        "model": text,
        "parameters": {text: text},
        "reference": {"name": text, "settings": {text: number}, "kernels": [text]},
        "candidate": {"name": text, "dtype": text, "device": text, "settings": {text: text}},
        "tensors": [
            tensor(text, number, detail=detail, worst=element, axes=[text], **words),
            tensor(text, kind=text, worst=element),
        ],
        "findings": [{"check": text, "verdict": "fail", "message": text}],
        "probes": [
            {"name": text, "status": status, "ratio": number, "detail": text}
            for status in ("fail", "refused", "not_run")
        ],
        "coverage": {
            "total": 3,
            "unchecked": {text: text},
            "margin": number,
            "closest": text,
            "gaps": [
                dict.fromkeys(("what", "why", "probe", "cleared_by"), text) | {"seen": number}
            ],
            "branches": {"reached": 1, "total": 2, "missed": [text]},
        },
        "dump": {
            "paired": [{**call, "module": text, "layout": text, "verdict": "fail"}],
            "unpaired": [text],
            "uncovered": [{"modules": [f"{text}.1"], "judged_at": text}],
        },
        "generation": {"steps": 2, "divergence": parting},
        "training": {"steps": [step], "first_failing_step": 1},
        "memory": {"reference": {"forward": 0}, "candidate": {"forward": 0}, "ratio": number},
        "speed": {
            "reference": timing,
            "candidate": timing,
            "speedup": number,
            "repeats": 3,
            "backward": False,
        },
        "diagnosis": {
            **dict.fromkeys(("module", "cause", "pattern"), text),
            "smallest": {"spec": {"model": "bert-attention", "name": text}, "trigger": text},
            "tokens": {**tokens, "kl": [number, 0.0], "text": [prediction]},
            "modules": [{**call, "by_position": [number, 0.5]}, {**call, "name": ""}],
            "notes": [text],
        },
        "error": {"stage": text, "message": text, "traceback": text},
        "notes": [text],
        "difference": difference,
        "accepted": [{"difference": difference, "status": each} for each in ("accepted", "grown")],
    }
    return case(text, 2.0, **parts | fields)


def report(*members, versions=None, **spec):
    numbered = [each.model_copy(update={"index": index}) for index, each in enumerate(members)]
    environment = Environment(versions=versions or {"torch": "2.13"})
    return assemble({"model": "bert-attention", **spec}, numbered, environment, 1.5)


def descend(service, *commits, repository=None):
    """Makes each of `commits` the parent of the next."""
    parents = {commit: [parent] for parent, commit in itertools.pairwise(commits)}
    with service.database.write() as connection:
        store_parents(connection, repository, parents, Witness.CLIENT)


def store(service, finished, name="tiny", log=None, **columns):
    """The id of a new job that ended with the report `finished`."""
    job_id = secrets.token_hex(8)
    row = {
        "id": job_id,
        "state": "done",
        "name": name,
        "history_key": name.encode().hex()[:100],
        "model": "bert-attention",
        "reference": "eager",
        "candidate": "fused",
        **dict.fromkeys(("cases_total", "cases_done"), len(finished.cases)),
        **dict.fromkeys(("created_at", "started_at", "finished_at"), now()),
        **outcome_columns(finished),
        **columns,
    }
    document = {
        "job_id": job_id,
        "specs": finished.spec if isinstance(finished.spec, list) else [finished.spec],
        "resolved": finished.spec,
        "needs": "{}",
        "environment": finished.environment.model_dump_json(),
        "head": finished.model_dump_json(exclude={"cases"}),
    }
    with service.database.write() as connection:
        connection.execute(jobs.insert(), row)
        connection.execute(documents.insert(), document)
        for each in finished.cases:
            connection.execute(cases.insert(), case_columns(job_id, each))
        if log:
            connection.execute(logs.insert(), {"job_id": job_id, "size": len(log), "text": log})
        index_job(connection, job_id)
    while standings.refresh(service.database):
        pass
    return job_id
