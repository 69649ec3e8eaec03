"""History: one verdict for each case and commit, in git's order.

`results` says which case a result is of, and `index` stores that. `graph` and `parents` hold git's
order. `branch` puts a spec's runs in it, and `failures` follows each case along them. The rest are
questions put to those: `baseline` (is it new?), `standings` (does it pass?) and `changes`.
"""
