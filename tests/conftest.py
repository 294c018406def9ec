import logging
import os
import shutil
import time
from functools import cache
from pathlib import Path

# Before JAX starts: enough devices for a mesh, and no trace left in the user's home.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # which halves the time to compile
os.environ.setdefault("AUDEX_JAX_CACHE", str(Path(__file__).parents[1] / ".pytest_cache" / "jax"))

import jax
import pytest
from filelock import FileLock
from helpers import REFERENCE, TEXT
from huggingface_hub import constants
from hypothesis import settings
from materialize import materialize

import audex_jax
from eval.generation.model import EngineSystem
from scripts.rehearsal.hub import serving

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=150, database=None
)
settings.load_profile("seeded")
# Which waits are long depends on the machine, and must not change what a test sees on stderr.
logging.getLogger("audex_jax.common.waits").setLevel(logging.ERROR)


def pytest_itemcollected(item):
    """Mark the tests of the later tiers as slow too, so that the quick subset leaves them out."""
    if item.get_closest_marker("ci_only") or item.get_closest_marker("exhaustive"):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def private_anchors(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


@pytest.fixture
def optimised():
    """Compile as users do: for the proofs of exactness, and where running outweighs compiling."""
    usual = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", usual)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, worker_id):
    """The folder of a reference case, such as `audex/dense`, with `model` and maybe `codec`."""
    base = tmp_path_factory.getbasetemp()
    shared = base if worker_id == "master" else base.parent

    def written(case):
        folder = shared / case.replace("/", "-")
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                materialize(REFERENCE / case, tmp_path_factory.mktemp("case")).rename(folder)
        return folder

    return written


@pytest.fixture(scope="session")
def model(checkpoint):
    @cache
    def load(case, **arguments):
        root = checkpoint(case)
        codec = root / "codec" if (root / "codec").exists() else None
        return audex_jax.load(root / "model", codec=codec, dtype="float32", **arguments)

    return load


@pytest.fixture(scope="session")
def dense(model):
    return model("audex/dense")


@pytest.fixture(scope="session")
def nano():
    return audex_jax.load(dtype="float32")


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    """A case's model folder that a test may damage."""
    return lambda case: Path(shutil.copytree(checkpoint(case) / "model", tmp_path / "model"))


@pytest.fixture
def empty_hub(tmp_path, monkeypatch):
    """A mock hub on loopback in the real one's place, with an empty cache and no pauses."""
    with serving() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(time, "sleep", lambda _: None)
        yield hub


@pytest.fixture
def spoken(monkeypatch):
    """The items that evaluations have our own models speak during a test."""
    items, record = [], EngineSystem.record
    monkeypatch.setattr(
        EngineSystem, "record", lambda system, new: items.extend(new) or record(system, new)
    )
    return items


@pytest.fixture
def compiles():
    """The names of the programs that are compiled, or read from the cache, during a test."""
    names = []

    def note(event, seconds, fun_name=None, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


# For each family: a case, steps that give a few chunks of audio, and an option that it lacks.
FAMILIES = {
    "audex": ("audex/hybrid", 40, "ref_audio"),
    "outetts": ("outetts/qwen3", 120, "cfg_scale"),
    "higgs": ("higgs/tiny", 22, "cfg_scale"),
    "ming": ("ming/dense", 4, "top_k"),
    "drama": ("drama/small", 40, "sigma"),
}


# Drama takes as long to compile as the other four together.
FAMILY_PARAMS = [
    pytest.param(name, marks=pytest.mark.ci_only if name == "drama" else ()) for name in FAMILIES
]


@pytest.fixture(scope="module", params=FAMILY_PARAMS)
def family(request, model):
    """Each family's model, options that give a little audio, and an option that it lacks."""
    case, steps, foreign = FAMILIES[request.param]
    tts, options = model(case), {"max_steps": steps, "min_steps": steps, "temperature": 0.9}
    if tts.family == "outetts":  # `min_steps` does not hold back its end of text
        first, second = tts._family.codes
        options |= {"allowed_token_min": first[0], "allowed_token_max": second[-1]}
    return tts, options, foreign


@pytest.fixture(scope="module")
def family_speech(family):
    """What the family's model makes of `TEXT` with its options and the seed 5."""
    tts, options, _ = family
    return tts.speak(TEXT, seed=5, **options)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers finish together."""
    names = ("conformance", "faults", "commands", "server", "voices", "contract", "training")
    order = {f"test_{name}": index for index, name in enumerate(names)}
    items.sort(key=lambda item: (order.get(item.path.stem, len(names)), item.path.stem))
