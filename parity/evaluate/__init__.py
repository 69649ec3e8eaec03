"""One trial on two sides: `trial.evaluate` makes its runs, and gives an `Evaluation`."""
