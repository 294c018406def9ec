"""All that shows or checks an option follows from its one declaration."""

import inspect
import subprocess
import sys

import pytest
from helpers import ROOT

import audex_jax
from audex_jax.options.schema import OPTIONS, SCALARS
from audex_jax.options.validation import validate_options
from scripts import document_options

NUMBERS = [name for name, bounds in SCALARS.items() if bounds.kind is not bool]


def test_the_manual_holds_the_tables_of_todays_declarations():
    assert document_options.PAGE.read_text(encoding="utf-8") == document_options.updated_page()


def test_speak_shows_every_option_and_its_help():
    assert set(OPTIONS) < set(inspect.signature(audex_jax.TTS.speak).parameters)
    assert all(option.help in audex_jax.TTS.speak.__doc__ for option in OPTIONS.values())


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_is_held_to_its_declared_bounds(name):
    option = OPTIONS[name]
    assert validate_options({name: option.high}) == {name: option.high}
    for value in (option.low - 1, 2 * option.high + 1, float("nan"), "1", True):
        with pytest.raises(audex_jax.InputError, match=f"{name} should be"):
            validate_options({name: value})


# Declares one more option before anything has read the declarations, as an edit to the file would.
WITH_A_NEW_OPTION = """
import importlib.machinery

NEW = '''
    sparkle: Any = option(
        float, default=0.5, high=3, scope=Scope.AUDIO, group=Group.SAMPLING, help="Adds sparkle."
    )
    seed: int = option('''


def get_code(loader, name, original=importlib.machinery.SourceFileLoader.get_code):
    if name != "audex_jax.options.speech":
        return original(loader, name)
    source = loader.get_source(name).replace("\\n    seed: int = option(", NEW)
    return compile(source, loader.path, "exec")


importlib.machinery.SourceFileLoader.get_code = get_code

import audex_jax
from audex_jax.cli import main
from audex_jax.server.schemas import SpeechBody
from scripts.document_options import markdown_tables

assert audex_jax.load().settings(sparkle=2)["sparkle"] == 2
assert "sparkle" in SpeechBody.model_fields
assert "| `sparkle` | 0 to 3 | Adds sparkle. |" in markdown_tables()
main()
"""


@pytest.mark.slow
def test_a_new_option_takes_one_declaration():
    command = [sys.executable, "-c", WITH_A_NEW_OPTION, "speak", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "--sparkle" in done.stdout and "Adds sparkle." in done.stdout
