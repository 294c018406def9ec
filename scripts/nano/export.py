"""Writes the trained networks in Audex's published layout."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save
from tokenizers import Tokenizer

from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.tensors import INDEX, SINGLE_FILE
from audex_jax.common.files import write_json, write_whole
from audex_jax.families.audex import Audex, speech_decoder, template
from audex_jax.families.audex.family import THINKER_ONLY
from audex_jax.families.base import Parts
from modeling.weights import Params
from scripts.nano import decoder, thinker

PIECE_CHARS = 160  # about 600 frames, well within the rows that it was trained on
PRECISE = ("A_log", ".D", "dt_bias", "e_score_correction_bias")


def export(out: Path, tokenizer: Tokenizer, thinker_params: Params, decoder_params: Params) -> None:
    thinker_folder, decoder_folder = out / THINKER_ONLY, out / speech_decoder.FOLDER
    for folder in (thinker_folder, decoder_folder):
        folder.mkdir(parents=True, exist_ok=True)
    manifest = {"model_type": "nemotron_labs_audex", "audex_jax": {"piece_chars": PIECE_CHARS}}
    write_json(out / "config.json", manifest)
    write_json(decoder_folder / "config.json", decoder.CONFIG)
    write_json(thinker_folder / "config.json", thinker.CONFIG)
    eos = [tokenizer.token_to_id(token) for token in ("</s>", "<|im_end|>")]
    special_ids = {key: thinker.CONFIG[key] for key in ("bos_token_id", "pad_token_id")}
    write_json(thinker_folder / "generation_config.json", special_ids | {"eos_token_id": eos})
    write_whole(thinker_folder / "tokenizer.json", tokenizer.to_str())
    named = {"bos_token": "<s>", "eos_token": "<|im_end|>", "unk_token": template.UNKNOWN}
    write_json(
        thinker_folder / "tokenizer_config.json",
        named | {"tokenizer_class": "PreTrainedTokenizerFast"},
    )

    family = Audex.open(Repository(out, out.name), Parts())
    tensors = _rounded(family.network("lm").stored_tensors(thinker_params))
    write_whole(thinker_folder / SINGLE_FILE, save(tensors, {"format": "pt"}))
    size = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
    write_json(
        thinker_folder / INDEX,
        {"metadata": size, "weight_map": dict.fromkeys(tensors, SINGLE_FILE)},
    )

    tensors = family.network("codec").stored_tensors(decoder_params)
    # Upstream's class expects this tensor, though only its own training uses it.
    shape = (decoder.CONFIG["hidden_dim"], decoder.CONFIG["hop_length"])
    tensors["module.wav_proj.weight"] = np.zeros(shape, np.float32)
    write_whole(decoder_folder / SINGLE_FILE, save(_rounded(tensors), {"format": "pt"}))


def _rounded(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        name: np.ascontiguousarray(
            tensor if name.endswith(PRECISE) else tensor.astype(jnp.bfloat16)
        )
        for name, tensor in tensors.items()
    }
