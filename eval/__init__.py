"""CER gates and sweeps. Only the names exported here, and the commands, are public."""

from eval.comparison import difference_between
from eval.results import Results, load_results
from eval.runner import run

__all__ = ["Results", "difference_between", "load_results", "run"]
