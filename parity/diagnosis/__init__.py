"""After a failure: where it starts, why, and the smallest case that shows it.

`failure` picks the pass and the dtype to study. `run_log`, `module_errors` and `location` find the
module, `pattern` and `nan` the error's shape, `causes` the reason and `smallest` the trigger.

Importing this package does not import torch, so that the registry of causes can be listed.
"""
