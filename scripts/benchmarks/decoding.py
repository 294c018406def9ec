"""A backbone alone through `load_lm`, beside its peers."""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file
from tabulate import tabulate

import audex_jax
from audex_jax.checkpoint.architectures import read_architecture
from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.tensors import SINGLE_FILE
from audex_jax.families import RELEASES
from audex_jax.families.audex.family import THINKER_ONLY
from scripts.benchmarks import peers
from scripts.benchmarks.machine import run_in_new_process
from scripts.benchmarks.published import RandomTensors, read_release

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What the hybrid changes in Audex 30B's config.
HYBRID_OVERRIDES = {
    "hybrid_override_pattern": "MEM*E",
    "num_hidden_layers": 5,
    "n_routed_experts": 32,
    "vocab_size": 4096,
}


Measure = Callable[[], list[float]]  # it returns each run's steps a second


def our_rates(folder: Path, quantize: str | None, batch: int) -> list[float]:
    """Each run's steps a second, summed over the batch. The first compiles, and is left out."""
    lm = audex_jax.load_lm(folder, dtype="bfloat16", quantize=quantize)
    prompts = [np.add(peers.PROMPT, row) for row in range(batch)]
    rates = []
    for _ in range(1 + peers.RUNS):
        replies = lm.generate_many(prompts, max_steps=peers.STEPS, min_steps=peers.STEPS)
        rates.append(sum(map(len, replies)) / lm.timing.decode)
    return rates[1:]


def write_hybrid(folder: Path) -> None:
    """Write a short `nemotron_h` checkpoint at Audex 30B's widths, with random weights."""
    configs = read_release("audex", RELEASES["audex-30b"].hub_id)["config"]
    config = configs[f"{THINKER_ONLY}/config.json"] | HYBRID_OVERRIDES
    (folder / "config.json").write_text(json.dumps(config))
    tensors = RandomTensors(read_architecture(ConfigFile(config)).network(lambda: tensors))
    values = {name: tensors.read(name) for name in tensors.names}
    save_file(values, folder / SINGLE_FILE, metadata={"format": "pt"})


def compare_engines(backbone: str, rounds: int) -> None:
    """Print a table of each engine's speed on `smollm2` or `hybrid`."""
    rates: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        if backbone == "hybrid":
            folder = Path(scratch)
            run_in_new_process(write_hybrid, folder)
        else:
            folder = Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", SINGLE_FILE]))
        engines = dict(_prepare_engines(backbone, folder, Path(scratch)))
        # The engines take turns, so that a machine whose speed drifts treats them alike.
        for _ in range(rounds):
            for label, measure in engines.items():
                rates[label] += run_in_new_process(measure)
    print(_format_rates(backbone, rates), end="\n\n")


def _format_rates(backbone: str, rates: dict[str, list[float]]) -> str:
    medians = {label: statistics.median(runs) for label, runs in rates.items()}
    transformers_medians = [medians[label] for label in medians if "transformers" in label]
    baseline = max(transformers_medians, default=np.nan)
    rows = [
        (label, medians[label], min(runs), max(runs), medians[label] / baseline)
        for label, runs in rates.items()
    ]
    headers = (backbone, "steps/s", "least", "most", "x transformers' best")
    return tabulate(rows, headers, "github", floatfmt=("", ".1f", ".1f", ".1f", ".2f"))


def _prepare_engines(backbone: str, folder: Path, scratch: Path) -> Iterator[tuple[str, Measure]]:
    """Each engine's label and its measurement. llama.cpp's files are written to `scratch`."""
    is_dense = backbone != "hybrid"
    for quantize, gguf_type in ((None, "BF16"), ("int8", "Q8_0")):
        yield f"audex-jax {quantize or 'bfloat16'}", partial(our_rates, folder, quantize, batch=1)
        if is_dense and _are_installed("llama_cpp", "gguf"):
            file = scratch / f"{gguf_type}.gguf"
            peers.write_gguf(folder, file, gguf_type)
            yield f"llama.cpp {gguf_type}", partial(peers.llama_cpp_rates, file)
    if is_dense:
        yield "audex-jax bfloat16, batch 8", partial(our_rates, folder, quantize=None, batch=8)
    if _are_installed("torch", "transformers"):
        expert_implementations = (None,) if is_dense else ("eager", "grouped_mm")
        for dtype in ("bfloat16", "float32"):
            for experts in expert_implementations:
                label = f"transformers {dtype} {experts or ''}".strip()
                yield label, partial(peers.transformers_rates, folder, dtype, experts)


def _are_installed(*modules: str) -> bool:
    """Whether a peer's modules are all there. If they are not, it says so."""
    missing = [module for module in modules if not find_spec(module)]
    if missing:
        print(f"{missing[0]} is not installed, so that peer is left out; see the extra `bench`")
    return not missing
