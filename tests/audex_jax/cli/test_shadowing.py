"""Commands and programs in a folder with a user's own `eval`, `sampling` or `modeling`."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT

from audex_jax.backend.supervising import CHECKER

pytestmark = pytest.mark.slow
MUST_NOT_RUN = "raise SystemExit('a file of the user was run')"
SHADOWS = dict.fromkeys(("eval.py", "sampling.py", "modeling/__init__.py"), MUST_NOT_RUN)
CONSOLE_SCRIPT = "from audex_jax.cli import main\nmain()"


@pytest.fixture
def python(tmp_path):
    """Runs Python in a new folder that holds `files`."""

    def run(files, *arguments):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(content)
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )

    return run


@pytest.mark.parametrize(
    "command",
    [
        ("-m", "audex_jax", "sweep"),
        ("audex-jax", "eval"),  # the script's folder is first on the path, and holds the shadows
        ("bin/audex-jax", "eval"),
    ],
)
def test_the_commands_are_not_shadowed_and_find_the_users_metric(python, command):
    files = SHADOWS | {"audex-jax": CONSOLE_SCRIPT, "bin/audex-jax": CONSOLE_SCRIPT}
    files["my_metrics.py"] = "def length(take): ..."
    result = python(files, *command, "--metrics", "my_metrics:length")
    assert result.returncode == 2
    assert "audex-jax: error: give either --lang" in result.stderr


def test_a_child_process_is_not_shadowed(python):
    """It is started with `-m`, and so has the working folder on its path."""
    result = python(SHADOWS, *CHECKER[1:])
    assert "backend/checking.py" in result.stderr  # it got as far as missing its arguments
    assert "ImportError" not in result.stderr


@pytest.mark.parametrize(
    ("file", "shown"), [("sampling.py", "sampling.py"), ("modeling/__init__.py", "modeling")]
)
def test_importing_the_package_names_what_shadows_it(python, tmp_path, file, shown):
    result = python({file: MUST_NOT_RUN}, "-c", "import audex_jax")
    assert f"ImportError: {tmp_path / shown} shadows" in result.stderr
    assert "Rename it" in result.stderr


@pytest.mark.parametrize("file", ["sampling.py", "modeling.py"])
def test_running_our_eval_names_what_shadows_the_other_packages(python, tmp_path, file):
    result = python({file: MUST_NOT_RUN}, "-m", "eval.cer")
    assert f"ImportError: {tmp_path / file} shadows" in result.stderr


@pytest.mark.parametrize("file", ["eval.py", "eval/__init__.py"])
def test_running_our_module_through_the_users_eval_is_explained(python, file):
    result = python({file: "import audex_jax"}, "-m", "eval.cer")
    assert "shadows the package `eval`" in result.stderr
    assert "audex-jax eval" in result.stderr


@pytest.mark.parametrize("use", ["import eval; eval.run()", "from eval import run"])
def test_a_script_called_eval_that_wants_ours_is_told(python, tmp_path, use):
    result = python({"eval.py": f"import audex_jax\n{use}"}, "eval.py")
    assert result.returncode == 1
    assert f"{tmp_path / 'eval.py'} shadows" in result.stderr


def test_a_users_own_eval_goes_on_working_beside_folders_of_data(python):
    files = {"eval.py": "import audex_jax, eval\nprint(__name__)", "sampling/notes.txt": ""}
    result = python(files, "eval.py")
    assert (result.returncode, result.stdout.split()) == (0, ["eval", "__main__"])
    assert "shadows" not in result.stderr


def test_a_users_package_may_have_a_module_of_the_same_name(python):
    files = {"eval/__init__.py": "import audex_jax", "eval/cer.py": "print('mine')"}
    assert python(files, "-m", "eval.cer").stdout == "mine\n"


def test_a_folder_of_data_shadows_nothing_and_help_loads_no_evaluation(python):
    program = (
        "import sys\n"
        "from audex_jax.cli import commands\n"
        "commands(['--help'], standalone_mode=False)\n"
        "assert 'eval' not in sys.modules\n"
        "from eval import run"
    )
    result = python({"eval/scores.csv": ""}, "-c", program)
    assert result.returncode == 0, result.stderr
