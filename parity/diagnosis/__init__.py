"""Stage 4: after a failure, where it starts, why, and the smallest case that shows it.

`scene` picks the pass and the arithmetic to study. `tape`, `survey` and `location` find the module,
`pattern` and `nan` the error's shape, `causes` the reason and `smallest` the trigger.

Importing this package does not import torch, so that the registry of causes can be listed.
"""
