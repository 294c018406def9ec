"""At the released sizes, the loaders want exactly the tensors that the releases have."""

import json
import math
import re
import shutil
from dataclasses import replace
from fnmatch import fnmatchcase
from types import SimpleNamespace

import pytest
from helpers import REFERENCE

from audex_jax.checkpoint.architectures import read_architecture
from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.families.audex import listener, sounds, speech_decoder
from audex_jax.families.base import Parts
from audex_jax.families.drama import converted
from audex_jax.families.drama import release as fish
from audex_jax.families.drama.config import DramaConfig, read_lm
from audex_jax.families.drama.family import Drama
from audex_jax.families.higgs import Higgs
from audex_jax.families.ming import Ming
from audex_jax.families.outetts import codec as outetts_codec
from scripts.benchmarks.published import shapes_file


def published(family, name):
    return json.loads((REFERENCE / family / "published.json").read_text())[name]


def repository_of(release, folder):
    for name, fields in release["config"].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(fields))
    return Repository(folder, "release")


def assert_accounts_for(release, networks, unused=()):
    """Each wanted tensor is published with its shape; each published one is wanted or unused."""
    listed = {name: shape for file in release["tensors"].values() for name, shape in file.items()}
    patterns = {
        name: re.compile(re.sub(r"\\\{\w+\\\}", r"\\d+", re.escape(name))) for name in listed
    }
    wanted = {
        name: shape for network in networks for name, shape in network.stored_shapes().items()
    }
    matched = set()
    for name, shape in wanted.items():
        entry = (
            name if name in listed else next(e for e, p in patterns.items() if p.fullmatch(name))
        )
        assert list(shape) == listed[entry], name
        matched.add(entry)
    left = [name for name in listed if name not in matched]
    assert [name for name in left if not any(fnmatchcase(name, p) for p in unused)] == []
    return wanted


def count(network):
    return sum(map(math.prod, network.stored_shapes().values()))


@pytest.mark.parametrize(
    ("size", "parameters", "tensors"),
    [("30B-A3B", 31_977_054_528, 6_733), ("2B", 2_250_360_832, 717)],
)
@pytest.mark.parametrize("folder", ["checkpoint_folder_audiogen", "checkpoint_folder_full"])
def test_audex(size, parameters, tensors, folder, tmp_path):
    release = published("audex", f"nvidia/Nemotron-Labs-Audex-{size}")
    repository = repository_of(release, tmp_path)
    architecture = read_architecture(repository.config(f"{folder}/config.json"))
    thinker = architecture.network(None)
    ears = listener.network(
        repository, "checkpoint_folder_full", architecture.config.backbone.hidden_size
    )
    config = speech_decoder.read_config(repository.config(f"{speech_decoder.FOLDER}/config.json"))
    decoder = speech_decoder.network(repository, config)
    listed = [thinker, decoder]
    if size != "2B":  # whose list leaves its listener out
        listed.append(ears)
    assert_accounts_for(release, listed, decoder.unused)
    assert count(thinker) == parameters
    assert len(thinker.stored_shapes()) + len(ears.stored_shapes()) == tensors


def test_xcodec():
    release = published("audex", "hf-audio/xcodec-hubert-general-balanced")
    config = sounds.read_config(ConfigFile(release["config"]["config.json"]))
    assert_accounts_for(release, [sounds.network(None, config)])
    assert config.lookahead == 10


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("Llama-OuteTTS-1.0-1B", 1_248_397_312), ("OuteTTS-1.0-0.6B", 602_013_696)],
)
def test_outetts(name, parameters):
    release = published("outetts", f"OuteAI/{name}")
    network = read_architecture(ConfigFile(release["config"]["config.json"])).network(None)
    assert_accounts_for(release, [network])
    assert count(network) == parameters


def test_outetts_codec():
    release = published("outetts", outetts_codec.REPOSITORY)
    listed = release["tensors"][outetts_codec.FILE]
    shapes = {re.sub(r"\{\w+\}", str(n), k): tuple(v) for k, v in listed.items() for n in range(2)}
    file = SimpleNamespace(origin="release", names=shapes, shape=shapes.__getitem__)
    config = outetts_codec.read_config(file)
    halves = [
        outetts_codec.decoder_network(config, file),
        outetts_codec.encoder_network(config, file),
    ]
    wanted = assert_accounts_for(release, halves)
    assert (len(wanted), sum(map(math.prod, wanted.values()))) == (252, 73_909_506)
    assert (config.hop, config.lookahead) == (320, 10)


@pytest.mark.parametrize("size", ["0.5B", "16.8B-A3B"])
def test_ming(size, tmp_path):
    release = published("ming", f"inclusionAI/Ming-omni-tts-{size}")
    shutil.copy(REFERENCE / "ming/dense/files/model/tokenizer.json", tmp_path)
    family = Ming.open(repository_of(release, tmp_path), Parts())
    networks = [family.network(name) for name in ("lm", "codec", "encoder")]
    never_used = ("audio.*.embed_tokens.*", "audio.encoder.norm.*", "*.inv_freq", "model.lm_head.*")
    assert_accounts_for(release, networks, (*never_used, "*.audio_gate.*", "*.image_gate.*"))


def drama_networks(layout):
    lm, depth = read_lm(layout.file)
    config = DramaConfig(lm, layout.codec_config(), 8192, 300, depth)
    family = Drama(None, config, SimpleNamespace(id=lambda token: 0), layout)
    return [family.network(name) for name in ("lm", "codec", "encoder")]


@pytest.mark.slow
def test_drama(tmp_path):
    release = published("drama", "fishaudio/drama-3")
    layout = fish.DramaRelease(repository_of(release, tmp_path))
    layout.codec_tensors = shapes_file(
        release["tensors"]["codec.pth"], {"_module": 8, "block.5": 4}
    )
    lm, *codec = networks = drama_networks(layout)
    assert_accounts_for(release, networks, ("*.freqs_cis", "*.causal_mask"))
    assert len(lm.stored_shapes()) == 62_245
    both = codec[0].stored_shapes() | codec[1].stored_shapes()
    assert (len(both), sum(map(math.prod, both.values()))) == (535, 391_430_530)


@pytest.mark.slow
def test_drama_converted(tmp_path):
    release = published("drama", "apiplant/drama-q4")
    layout = converted.Converted(repository_of(release, tmp_path), None)
    depths = {"post.": 8, "pre.": 8, "tr.": 4}
    layout.codec_tensors = shapes_file(release["tensors"]["codec.safetensors"], depths)
    # Our names begin with their file's, and the list's do not.
    networks = [
        SimpleNamespace(
            stored_shapes={k.rpartition("/")[2]: v for k, v in n.stored_shapes().items()}.copy
        )
        for n in drama_networks(layout)
    ]
    assert_accounts_for(release, networks, ("lm_head_cand_ids",))


def test_higgs(tmp_path):
    release = published("higgs", "bosonai/higgs-tts-3-4b")
    repository = repository_of(release, tmp_path)
    shutil.copy(REFERENCE / "higgs/tiny/files/model/tokenizer.json", tmp_path)
    family = Higgs.open(repository, Parts())
    networks = [family.network(name) for name in ("lm", "codec", "encoder")]
    training_only = ("*.fc1.*", "*.decoder_semantic.*", "*.masked_spec_embed", "*.embed_avg")
    assert_accounts_for(
        release, networks, (*training_only, "*.cluster_size", "*.inited", "tied.head.*")
    )
    assert count(networks[0]) == 4_043_480_576
    assert family.config.codec.lookahead == 10

    untied = replace(
        family, config=replace(family.config, lm=replace(family.config.lm, tied_head=False))
    )
    assert "tied.head.modality_heads.0.weight" in untied.network("lm").stored_shapes()
