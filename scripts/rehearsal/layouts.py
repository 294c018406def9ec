"""What each release's repositories hold, from the configs and shapes in `published.json`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from audex_jax.families import RELEASES
from audex_jax.families.audex.family import FULL, THINKER_ONLY
from audex_jax.families.ming.config import POOLER_LAYERS
from audex_jax.families.outetts import codec as dac
from scripts.benchmarks.published import release_of
from scripts.rehearsal import vocabulary
from scripts.rehearsal.weights import Tensor

Tensors = dict[str, Tensor]

DEPTH_FIELDS = ("num_hidden_layers", "depth", "encoder_layers")
# What a small Audex divides by `NARROWING`: its vocabulary would otherwise take gigabytes.
AUDEX_WIDTHS, NARROWING = (1024, 2048, 6144, 8192, 9216), 8
AUDEX_WIDTH_FIELDS = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("hidden_dim", "vq_dim", "heads"),
)
DAC_CONFIG = "metadata.kwargs"


@dataclass(frozen=True)
class RepositoryFiles:
    """The files of one repository, each under its path."""

    hub_id: str
    commit: str
    documents: dict[str, Any]  # JSON, or a function that makes it
    weights: dict[str, Tensors]
    # Files that only take up their size, since a command that speaks must not fetch them.
    placeholders: dict[str, int]
    unneeded_weights: tuple[str, ...] = ()  # nor these
    torch_metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def unneeded(self) -> set[str]:
        return {*self.placeholders, *self.unneeded_weights}


def audex(is_small: bool) -> list[RepositoryFiles]:
    hub_id, release = _release("audex-2b", is_small)
    configs, decoder_folder = release["config"], "audex_causal_speech_decoder"
    thinker_shapes, decoder_shapes = release["tensors"].values()
    full_config = configs[f"{FULL}/config.json"]
    thinker = _stacked(thinker_shapes, "BF16", {"": full_config["num_hidden_layers"]})
    thinker = _favouring(thinker, "lm_head.weight", vocabulary.AUDEX_SPEECH_IDS)
    decoder = _stacked(
        decoder_shapes, "F32", {"": configs[f"{decoder_folder}/config.json"]["depth"]}
    )
    listener = _audex_listener(full_config)
    if is_small:
        configs = _changed(configs, AUDEX_WIDTH_FIELDS, lambda size: size // NARROWING)
        thinker, decoder, listener = map(_narrowed, (thinker, decoder, listener))

    first, second = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
    documents = configs | {
        f"{THINKER_ONLY}/model.safetensors.index.json": _index({first: thinker}),
        f"{FULL}/model.safetensors.index.json": _index({first: thinker, second: listener}),
        f"{THINKER_ONLY}/tokenizer.json": vocabulary.audex_tokenizer,
        f"{FULL}/tokenizer.json": vocabulary.audex_tokenizer,
    }
    weights = {
        f"{FULL}/{first}": thinker,
        f"{FULL}/{second}": listener,
        f"{decoder_folder}/model.safetensors": decoder,
    }
    placeholders = {
        "checkpoint_folder_textonly/model.safetensors": 3_900_000_000,
        "nv-whisper/model.safetensors": 1_270_000_000,
        f"{FULL}/chat_template.jinja": 10_000,
        f"{FULL}/tokenizer_config.json": 10_000_000,
        f"{THINKER_ONLY}/tokenizer_config.json": 10_000_000,
        "README.md": 20_000,
    }
    commit = _commit(RELEASES["audex-2b"].commit)
    return [
        RepositoryFiles(hub_id, commit, documents, weights, placeholders, (f"{FULL}/{second}",))
    ]


def outetts(is_small: bool) -> list[RepositoryFiles]:
    hub_id, release = _release("outetts-0.6b", is_small)
    layers = release["config"]["config.json"]["num_hidden_layers"]
    tensors = _stacked(release["tensors"]["model.safetensors"], "BF16", {"": layers})
    tensors = _favouring(tensors, "model.embed_tokens.weight", *vocabulary.OUTETTS_CODE_IDS)
    model = RepositoryFiles(
        hub_id,
        _commit(RELEASES["outetts-0.6b"].commit),
        release["config"] | {"tokenizer.json": vocabulary.outetts_tokenizer},
        {"model.safetensors": tensors},
        {"vocab.json": 2_800_000, "merges.txt": 1_700_000, "tokenizer_config.json": 1_100_000},
    )
    codec_release = release_of("outetts", dac.REPOSITORY)
    codec = RepositoryFiles(
        dac.REPOSITORY,
        _commit(dac.COMMIT),
        {"config.json": codec_release["config"]["config.json"]},
        {dac.FILE: _stacked(codec_release["tensors"][dac.FILE], "F32", {})},
        {"weights_24khz_3kbps_v1.0.pth": 296_000_000},
        torch_metadata={"kwargs": codec_release["config"][f"{dac.FILE}:{DAC_CONFIG}"]},
    )
    return [model, codec]


def ming(is_small: bool) -> list[RepositoryFiles]:
    hub_id, release = _release("ming-0.5b", is_small)
    config = release["config"]["config.json"]
    vae = config["audio_tokenizer_config"]
    depths = {
        "model.model.": config["llm_config"]["num_hidden_layers"],
        "audio.encoder.encoder.": vae["enc_kwargs"]["backbone"]["num_hidden_layers"],
        "audio.encoder.aggregator.": POOLER_LAYERS,
        "audio.decoder.decoder.": vae["dec_kwargs"]["backbone"]["num_hidden_layers"],
        "flowloss.": config["ditar_config"]["depth"],
        "linear_proj_audio.": config["aggregator_config"]["depth"],
    }
    tensors = _stacked(release["tensors"]["model.safetensors"], "BF16", depths)
    for name in tensors:
        if name.endswith("inv_freq"):
            tensors[name] = tensors[name]._replace(kind="F32")
    documents = release["config"] | {"tokenizer.json": vocabulary.ming_tokenizer}
    placeholders = {"campplus.onnx": 28_000_000, "vocab.json": 2_800_000, "merges.txt": 1_700_000}
    commit = _commit(RELEASES["ming-0.5b"].commit)
    return [
        RepositoryFiles(hub_id, commit, documents, {"model.safetensors": tensors}, placeholders)
    ]


LAYOUTS: dict[str, Callable[[bool], list[RepositoryFiles]]] = {
    "audex-2b": audex,
    "outetts-0.6b": outetts,
    "ming-0.5b": ming,
}


def _release(alias: str, is_small: bool) -> tuple[str, dict[str, Any]]:
    hub_id = RELEASES[alias].hub_id
    assert hub_id
    release = release_of(alias.partition("-")[0], hub_id)
    if is_small:
        release["config"] = _changed(release["config"], DEPTH_FIELDS, lambda _: 1)
    return hub_id, release


def _commit(pinned: str | None) -> str:
    """A whole hash that starts with what is known of the release's."""
    return (pinned or "").ljust(40, "0")


def _audex_listener(config: Mapping[str, Any]) -> Tensors:
    """The audio encoder and projector. Only the 30B's are listed, and they differ in one width."""
    listed, _ = release_of("audex", RELEASES["audex-30b"].hub_id)["tensors"].values()
    shapes = {name: shape for name, shape in listed.items() if name.startswith("audio_")}
    shapes["audio_projector.fc2.weight"][0] = config["hidden_size"]
    return _stacked(shapes, "BF16", {"": config["audio_config"]["encoder_layers"]})


def _stacked(shapes: Mapping[str, list[int]], kind: str, depths: Mapping[str, int]) -> Tensors:
    """Every tensor, with `{layer}` filled in. `depths` has each stack's layers, by its prefix."""
    tensors = {}
    for pattern, shape in shapes.items():
        depth = next((depths[prefix] for prefix in depths if pattern.startswith(prefix)), 1)
        for layer in range(depth):
            tensors[pattern.format(layer=layer)] = Tensor(tuple(shape), kind)
    return tensors


def _favouring(tensors: Tensors, head: str, *codebooks: range) -> Tensors:
    """`tensors`, with a head that samples codes as a trained one does, so that there is audio."""
    return tensors | {head: tensors[head]._replace(codebooks=codebooks)}


def _narrowed(tensors: Tensors) -> Tensors:
    def narrow(size: int) -> int:
        return size // NARROWING if size in AUDEX_WIDTHS else size

    return {
        name: tensor._replace(shape=tuple(map(narrow, tensor.shape)))
        for name, tensor in tensors.items()
    }


def _changed(config: Any, fields: tuple[str, ...], change: Callable[[int], int]) -> Any:
    """A copy in which these fields, at any depth, have been through `change`."""
    if not isinstance(config, dict):
        return config
    return {
        key: change(value) if key in fields else _changed(value, fields, change)
        for key, value in config.items()
    }


def _index(shards: Mapping[str, Tensors]) -> dict[str, Any]:
    total = sum(tensor.nbytes for tensors in shards.values() for tensor in tensors.values())
    weight_map = {name: shard for shard, tensors in shards.items() for name in tensors}
    return {"metadata": {"total_size": total}, "weight_map": weight_map}
