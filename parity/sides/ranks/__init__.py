"""A side that is several processes of torch.distributed.

`runner.py` is the judge's end. It reaches each rank's `rank.py` through a group: processes that it
starts (`spawned.py`), or the caller's own (`group.py`).
"""
