"""After a failure: where it starts, why, and the smallest case that shows it.

`steps` runs the others. `failure` picks the pass and the dtype to study, `location` finds the
module, `pattern` describes the error, `causes` explains it and `smallest` shrinks the spec.

Importing this package does not import torch, so that the registry of causes can be listed.
"""
