import parity
from parity.candidates.chunked_patch.patch import chunked_sdpa
from parity.models.overlapped_io.markers import overlap_input, overlap_output
from parity.repro import load

assert all(map(callable, (chunked_sdpa, overlap_input, overlap_output, load)))

(case,) = parity.run({"model": "cosine", "diagnose": False}).cases
assert case.failures[0].probe == "huge", case.summary

report = parity.run({"model": "cosine", "candidate": "sine"})
assert report.diagnosis.cause == "it takes a sine", report

report = parity.run({"model": "cosine", "checks": ["small"]})
assert "it has 2 weights" in report.summary, report.summary
