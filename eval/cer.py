"""`python -m eval.cer`: the CER gates."""

from typing import Any

from audex_jax.cli import running
from audex_jax.cli.sections import sectioned_command
from eval.command import evaluate, evaluation_flags


@sectioned_command
@evaluation_flags
def command(**flags: Any) -> int:
    """Speak a set of sentences unguided and guided, transcribe them, and check the gates.

    The exit status is 1 if a gate fails. --cfg chooses the guided value.
    """
    return evaluate(flags, is_sweep=False).exit_status


if __name__ == "__main__":
    running.run(command, "python -m eval.cer")
