from pathlib import Path

SUBJECTS = Path(__file__).with_name("subjects.py")


def subject(name, candidate, **keys):
    return {"model": f"{SUBJECTS}:{name}", "candidate": candidate, "diagnose": False, **keys}


def statuses(case):
    return {probe.name: probe.status for probe in case.probes}
