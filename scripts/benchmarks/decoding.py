"""A backbone alone through `load_lm`, beside its peers."""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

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
from scripts.benchmarks.machine import apart
from scripts.benchmarks.published import RandomTensors, release_of

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HYBRID = {
    "hybrid_override_pattern": "MEM*E",
    "num_hidden_layers": 5,
    "n_routed_experts": 32,
    "vocab_size": 4096,
}


def our_rates(folder: Path, quantize: str | None, batch: int) -> list[float]:
    """Steps a second, summed over the batch."""
    lm, rates = audex_jax.load_lm(folder, dtype="bfloat16", quantize=quantize), []
    prompts = [np.add(peers.PROMPT, row) for row in range(batch)]
    for _ in range(1 + peers.RUNS):
        replies = lm.generate_many(prompts, peers.STEPS, peers.STEPS)
        rates.append(sum(map(len, replies)) / lm.timing.decode)
    return rates[1:]


def write_hybrid(folder: Path) -> None:
    configs = release_of("audex", RELEASES["audex-30b"].hub_id)["config"]
    config = configs[f"{THINKER_ONLY}/config.json"] | HYBRID
    (folder / "config.json").write_text(json.dumps(config))
    tensors = RandomTensors(read_architecture(ConfigFile(config)).network(lambda: tensors))
    save_file(
        {name: tensors.read(name) for name in tensors.names}, folder / SINGLE_FILE, {"format": "pt"}
    )


def compare(name: str, rounds: int) -> None:
    """The engines take turns, so that a machine whose speed drifts treats them alike."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if name == "hybrid":
            apart(write_hybrid, folder)
        else:
            folder = Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", SINGLE_FILE]))
        entrants = list(_entrants(name, folder, Path(scratch)))
        rates: dict[str, list[float]] = defaultdict(list)
        for _ in range(rounds):
            for label, *measurement in entrants:
                rates[label] += apart(*measurement)
    medians = {label: statistics.median(own) for label, own in rates.items()}
    best = max((rate for label, rate in medians.items() if "transformers" in label), default=np.nan)
    rows = [(k, rate, min(rates[k]), max(rates[k]), rate / best) for k, rate in medians.items()]
    headers = (name, "steps/s", "least", "most", "x transformers' best")
    print(tabulate(rows, headers, "github", floatfmt=("", ".1f", ".1f", ".1f", ".2f")), end="\n\n")


def _entrants(name: str, folder: Path, scratch: Path) -> Iterator[tuple[Any, ...]]:
    is_dense = name != "hybrid"
    for quantize, kind in ((None, "BF16"), ("int8", "Q8_0")):
        yield f"audex-jax {quantize or 'bfloat16'}", our_rates, folder, quantize, 1
        if is_dense and _has("llama_cpp", "gguf"):
            peers.write_gguf(folder, file := scratch / f"{kind}.gguf", kind)
            yield f"llama.cpp {kind}", peers.llama_cpp_rates, file
    if is_dense:
        yield "audex-jax bfloat16, batch 8", our_rates, folder, None, 8
    if _has("torch", "transformers"):
        for dtype in ("bfloat16", "float32"):
            for experts in (None,) if is_dense else ("eager", "grouped_mm"):
                label = f"transformers {dtype} {experts or ''}".strip()
                yield label, peers.transformers_rates, folder, dtype, experts


def _has(*modules: str) -> bool:
    if missing := [module for module in modules if not find_spec(module)]:
        print(f"{missing[0]} is not installed, so that peer is left out; see the extra `bench`")
    return not missing
