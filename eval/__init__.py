"""CER gates and sweeps. Only the names exported here, and the commands, are public."""

from eval.results import Results, difference_between, load_results
from eval.run import run

__all__ = ["Results", "difference_between", "load_results", "run"]
