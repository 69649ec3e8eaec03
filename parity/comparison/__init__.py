"""One trial on two runners: the oracle, the evidence that the judge needs, and the rows."""

# Not named `compare`: a package of that name would hide the function `parity.compare`.
