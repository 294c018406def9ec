"""What quantizing costs: divergence on SmolLM2, and the error rate of `audex-nano`."""

import jax
import numpy as np
from tabulate import tabulate

import audex_jax
import eval
from audex_jax.checkpoint.hub.repository import open_repository
from audex_jax.common.caching import content_digest, size_in_bytes
from audex_jax.text.tokenizer import Plain, PromptTokenizer
from eval.sets import select
from scripts.benchmarks.decoding import SMOLLM2

FORMS = {"float32": None, "bfloat16": None, "int8": "int8", "int4": "int4"}


def compare() -> None:
    tokenizer = PromptTokenizer(open_repository(SMOLLM2).file("tokenizer.json"))
    ids = tokenizer.encode(Plain(" ".join(s.text for s in select("en-24").sentences)))
    whisper, transcripts = audex_jax.load_whisper("openai/whisper-tiny"), dict[str, str]()

    def judge(samples: np.ndarray, rate: int) -> str:
        """Most sentences sound the same in every form, and are heard once."""
        if (key := content_digest(samples)) not in transcripts:
            transcripts[key] = whisper.transcribe((samples, rate))
        return transcripts[key]

    rows, exact = [], None
    for name, quantize in FORMS.items():
        dtype = "auto" if quantize else name
        lm = audex_jax.load_lm(SMOLLM2, dtype=dtype, quantize=quantize)
        own = np.asarray(jax.nn.log_softmax(lm.logits(ids)))
        exact = own if exact is None else exact
        divergence = np.sum(np.exp(exact) * (exact - own), axis=1).mean()
        nano = audex_jax.load(dtype=dtype, quantize=quantize)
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
