"""Each released model at its published sizes, with random weights and perhaps fewer layers."""

import json
import math
import re
import zlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from audex_jax.checkpoint.architectures import read_architecture
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.loading.host_arrays import allocate
from audex_jax.checkpoint.names import Shape
from audex_jax.checkpoint.network import Network
from audex_jax.checkpoint.tensors import TYPES
from audex_jax.families import RELEASES, open_family
from audex_jax.families.audex import Audex, speech_decoder
from audex_jax.families.audex.family import THINKER_ONLY
from audex_jax.families.base import Family, ModelConfig
from audex_jax.families.drama import Drama
from audex_jax.families.drama.config import DramaConfig, read_lm
from audex_jax.families.drama.release import DramaRelease
from audex_jax.families.outetts import OuteTTS
from audex_jax.families.outetts import codec as dac
from audex_jax.text.tokenizer import PromptTokenizer

REFERENCE = Path(__file__).parents[2] / "tests" / "reference"
# The tokenizers are the reference cases': only the prompt's length depends on them.
TOKENIZERS = {
    "audex-30b": f"audex/hybrid/files/model/{THINKER_ONLY}",
    "audex-2b": f"audex/dense/files/model/{THINKER_ONLY}",
    "outetts-1b": "outetts/llama/files/model",
    "outetts-0.6b": "outetts/qwen3/files/model",
    "higgs-4b": "higgs/tiny/files/model",
    "ming-16.8b": "ming/moe/files/model",
    "ming-0.5b": "ming/dense/files/model",
    "drama-3": "drama/small/files/model",
}
CONTEXT, PIECE_CHARS, POOL = 8_192, 300, 2**22 + 1


def release_of(family: str, hub_id: str | None) -> Any:
    return json.loads((REFERENCE / family / "published.json").read_text())[hub_id]


def published_family(alias: str, folder: Path) -> Family[Any]:
    """`folder` is for the configs, and must outlive the family."""
    name, vocabulary = alias.partition("-")[0], REFERENCE / TOKENIZERS[alias] / "tokenizer.json"
    release, repository = release_of(name, RELEASES[alias].hub_id), Repository(folder, alias)
    for file, fields in release["config"].items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(json.dumps(fields))
    (folder / "tokenizer.json").write_bytes(vocabulary.read_bytes())
    tokenizer = PromptTokenizer(vocabulary)

    def ids(pattern: str) -> range:
        count = next(n for n in range(2**20) if not tokenizer.has(pattern.format(n)))
        return tokenizer.id_range(pattern, count)

    if name == "audex":
        thinker = read_architecture(repository.config(f"{THINKER_ONLY}/config.json"))
        decoder = speech_decoder.read_config(
            repository.config(f"{speech_decoder.FOLDER}/config.json")
        )
        config = ModelConfig(thinker.config, decoder, CONTEXT, PIECE_CHARS)
        return Audex(
            repository, config, tokenizer, THINKER_ONLY, thinker, (), ids("<speechcodec_{}>"), ""
        )
    if name == "outetts":
        file = shapes_file(release_of(name, dac.REPOSITORY)["tensors"][dac.FILE], {"quantizers": 2})
        lm, codes = read_architecture(repository.config()), (ids("<|c1_{}|>"), ids("<|c2_{}|>"))
        config = ModelConfig(lm.config, dac.read_config(file), CONTEXT, PIECE_CHARS)
        return OuteTTS(repository, config, tokenizer, lm, file, codes)
    if name == "drama":
        layout = DramaRelease(repository)
        layout.codec_tensors = shapes_file(
            release["tensors"]["codec.pth"], {"_module": 8, "block.5": 4}
        )
        backbone, depth = read_lm(layout.file)
        sizes = DramaConfig(backbone, layout.codec_config(), CONTEXT, PIECE_CHARS, depth)
        return Drama(repository, sizes, tokenizer, layout)
    return open_family(repository)


def with_num_layers(family: Family[Any], layers: int) -> Family[Any]:
    lm = family.config.lm
    lm = replace(lm, backbone=replace(lm.backbone, layers=lm.backbone.layers[:layers]))
    return replace(family, config=replace(family.config, lm=lm))


def shapes_file(listed: dict[str, list[int]], depths: dict[str, int]) -> Any:
    """Tensors that have shapes and no values. `depths` gives each stack's count of layers."""
    shapes = {
        re.sub(r"\{\w+\}", str(index), name): tuple(shape)
        for name, shape in listed.items()
        for index in range(
            next((num_layers for key, num_layers in depths.items() if key in name), 1)
        )
    }
    return SimpleNamespace(origin="release", names=shapes, shape=shapes.__getitem__)


class RandomTensors:
    """The tensors that a network asks for, scaled so that its activations stay finite."""

    origin = "random weights"

    def __init__(self, network: Network) -> None:
        self.names = network.stored_shapes()
        self._kinds = {
            name + ending: kind
            for source in map(network.names.__getitem__, network.parameters)
            if source.packing
            for name in source.names
            for ending, kind in (
                (source.packing.codes, source.packing.kind),
                (source.packing.scales, "F32"),
            )
        }
        self._pool = np.random.default_rng(0).standard_normal(POOL, np.float32)

    def shape(self, name: str) -> Shape:
        return self.names[name]

    def kind(self, name: str) -> str:
        return self._kinds.get(name, "BF16")

    def place(self, name: str) -> tuple[Path, str]:
        raise NotImplementedError("random weights are in no file")

    def read(self, name: str) -> np.ndarray:
        shape, kind = self.shape(name), self.kind(name)
        values = allocate(shape, TYPES[kind])
        # Drawing billions of numbers would take minutes, so a stretch of them is repeated.
        # Its name says which, since threads read tensors in no fixed order.
        flat, start = values.reshape(-1), zlib.crc32(name.encode()) % (POOL // 2)
        stretch: np.ndarray = self._pool[start : start + min(flat.size, 2**18 + 1)]
        if kind == "F32" or math.prod(shape) == max(shape):  # scales, gains and biases
            is_gain = "norm" in name or name.endswith(("alpha", "window"))
            stretch = 0.02 * np.abs(stretch) + is_gain
        elif kind == "BF16":
            stretch = stretch / math.sqrt(math.prod(shape[1:]))
        stretch = stretch.astype(values.dtype)
        for at in range(0, flat.size, len(stretch)):
            flat[at : at + len(stretch)] = stretch[: flat.size - at]
        return values
