"""What quantizing costs: divergence on SmolLM2, and the error rate of `audex-nano`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tabulate import tabulate

import audex_jax
import eval
from audex_jax.checkpoint.hub.repository import open_repository
from audex_jax.common.caching import content_digest, size_in_bytes
from audex_jax.text.tokenizer import Plain, PromptTokenizer
from scripts.benchmarks.decoding import SMOLLM2
from scripts.benchmarks.stopwatch import TEXTS

# The arguments that load a model in each format. The first is the reference.
FORMATS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
}


def compare_formats() -> None:
    """Print each format's size, its KL divergence from float32, and its CER."""
    tokenizer = PromptTokenizer(open_repository(SMOLLM2).file("tokenizer.json"))
    ids = tokenizer.encode(Plain(" ".join(TEXTS)))
    judge = _load_caching_judge()
    reference = None
    rows = []
    for name, arguments in FORMATS.items():
        lm = audex_jax.load_lm(SMOLLM2, **arguments)
        log_probs = np.asarray(jax.nn.log_softmax(lm.logits(ids)))
        if reference is None:
            reference = log_probs
        divergence = np.sum(np.exp(reference) * (reference - log_probs), axis=1).mean()

        nano = audex_jax.load(**arguments)
        results = eval.run(nano, "en-24", grid={"cfg_scale": [1.5]}, judge=judge, progress=False)
        cer = results.baseline.cer.value
        rows.append((name, size_in_bytes(lm.params) / 1e6, divergence, f"{cer:.2%}"))
    headers = (
        "form",
        "SmolLM2, MB",
        f"KL from float32, over {len(ids)} tokens",
        "audex-nano's CER",
    )
    print(tabulate(rows, headers, "github", floatfmt=("", ".0f", ".4f")), end="\n\n")


def _load_caching_judge() -> Callable[[np.ndarray, int], str]:
    """A judge that transcribes equal clips once, since most are the same in every format."""
    whisper = audex_jax.load_whisper("openai/whisper-tiny")
    transcripts: dict[str, str] = {}

    def judge(samples: np.ndarray, rate: int) -> str:
        key = content_digest(samples)
        if key not in transcripts:
            transcripts[key] = whisper.transcribe((samples, rate))
        return transcripts[key]

    return judge
