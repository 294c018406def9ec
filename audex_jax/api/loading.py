"""`load` and `load_lm`."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
from jax.sharding import Mesh

from audex_jax.api.base import SpeakArguments
from audex_jax.api.lm import LM
from audex_jax.api.pipeline_loader import PipelineLoader
from audex_jax.api.preparation import Preparation
from audex_jax.api.tts import TTS
from audex_jax.api.workload import Workload, as_workload
from audex_jax.backend.devices import (
    MeshLike,
    claim_gpu_share,
    find_device,
    join_slurm_for,
    make_mesh,
    mesh_sizes,
)
from audex_jax.backend.placement import Placement
from audex_jax.backend.selection import check_choices, devices_of
from audex_jax.checkpoint.architectures import read_architecture, read_eos
from audex_jax.checkpoint.formats.orbax_params import OrbaxParams
from audex_jax.checkpoint.hub.repository import open_repository
from audex_jax.checkpoint.loading.footprints import Footprint, check_fit, footprint
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.checkpoint.network import Network, Weights
from audex_jax.checkpoint.saving.adapters import Adapter, apply_lora, replicated
from audex_jax.checkpoint.saving.conversion import Conversion, open_conversion
from audex_jax.checkpoint.tensors import SafeTensors
from audex_jax.common.files import StrPath
from audex_jax.engine.runtime import Runtime
from audex_jax.families import DEFAULT_MODEL, find_model, open_family
from audex_jax.families.base import Family, Parts
from audex_jax.options.deployment import Deployment, read_deploy_config
from audex_jax.options.schema import MAX_COUNT, Number, optional_count
from audex_jax.recognition.whisper import DEFAULT_WHISPER
from audex_jax.synthesis.pipeline import Pipeline
from sampling.heads.token import TokenHead

log = logging.getLogger(__name__)


def load(
    source: StrPath = DEFAULT_MODEL,
    *,
    codec: StrPath | None = None,
    dtype: str = "auto",
    quantize: str | None = None,
    mesh: MeshLike = None,
    revision: str | None = None,
    max_context: int | None = None,
    deploy_config: StrPath | None = None,
    experts: StrPath | None = None,
    aligner: StrPath = DEFAULT_WHISPER,
    codec_device: Any = None,
    device_expert_layers: int | None = None,
    attention: str = "auto",
    adapter: StrPath | None = None,
    kernels: str = "auto",
    fsdp: bool = False,
    precompile: Iterable[SpeakArguments] | Workload = (),
) -> TTS:
    """Load a speech model from its published files, which also say which family it is of.

    Args:
        source: An alias (`audex-jax models` lists them), a hub id or a folder.
        codec: A codec that is published separately: OuteTTS's DAC, or Audex's XCodec or X-Codec2.
        dtype: Of the language model's matrices: `auto` (as stored), `float32` or `bfloat16`.
        quantize: `int8` or `int4`, to quantize the language model's weights as they load.
        mesh: A `jax.sharding.Mesh`, or sizes such as `{"data": 2, "model": 4}`.
        revision: A branch, tag or commit on the hub.
        max_context: The most tokens of prompt and output together.
        deploy_config: A vllm-omni YAML file whose settings become the defaults.
        experts: A Drama release whose FP8 experts replace those of a conversion.
        aligner: The Whisper that times the words of an OuteTTS reference clip.
        codec_device: Where the codec runs, such as `gpu:1` or `cpu`.
        device_expert_layers: From this layer on, routed experts stay in host memory.
        attention: Which attention implementation prefill uses; see `docs/scaling.md`.
        adapter: The folder of a training run, or of one of its checkpoints.
        kernels: Whether a GPU runs the engine's own kernels: `auto`, `off` or `interpret`.
        fsdp: Divide the weights over the mesh's `data` axis too. Each pass then gathers them.
        precompile: What you will speak first, as `speak_many` takes it. Its programs are compiled
            while the weights download and load.
    """
    workload = as_workload(precompile)
    storage = storage_for(dtype, quantize, device_expert_layers)
    deployment = Deployment() if deploy_config is None else read_deploy_config(deploy_config)
    if deployment.ignored:
        log.warning("%s: ignoring %s", deploy_config, ", ".join(deployment.ignored))
    if deployment.gpu_share:
        claim_gpu_share(deployment.gpu_share)
    max_context = optional_count("max_context", max_context)
    join_slurm_for(mesh)
    deployment = deployment.within(jax.local_device_count())
    devices = make_mesh(deployment.mesh, deployment.devices) if mesh is None else make_mesh(mesh)
    codec_device = find_device(
        deployment.codec_device if codec_device is None else codec_device, "codec_device"
    )

    model = open_model(source, revision, Parts(codec, experts))
    family, devices = model.family, devices or model.saved_mesh
    context = max_context or deployment.max_context or family.config.max_context
    family = replace(
        family.with_config(replace(family.config, max_context=context)), aligner=aligner
    )
    storage = replace(
        storage, dtype=deployment.dtype if dtype == "auto" else dtype, mesh=devices, fsdp=bool(fsdp)
    )
    check_choices(kernels, attention, storage.dtype, devices)
    if codec_device is None and devices:
        codec_device = devices_of(devices)[0]

    def check_memory(weights: Weights | None) -> None:
        first = devices_of(devices)[0]
        beside = footprint(model.codec, WeightForm()).device * (codec_device in (None, first))
        check_fit(family.repository.name, storage, _sizes(model.lm, weights, beside), first)

    trained = None if adapter is None else Adapter(adapter, family.name)
    if trained and not trained.is_full:
        trained.check_fits(model.lm.shapes)
    if tuned := trained and trained.weights:
        family = replace(family, base_adapter=tuned.folder)
    if family.repository.revision and not model.conversion:  # before the weights are downloaded
        check_memory(None)
    has_lora = trained is not None and not trained.is_full
    if has_lora:  # it changes every program of the language model
        workload = None
    loader = PipelineLoader(
        family, model.lm, model.codec, storage, kernels, attention, codec_device, deployment
    )
    with loader.preparation(workload) as preparation:
        with family.repository.before_each_download(partial(loader.start_on_a_guess, preparation)):
            codec_weights = model.codec.checked_tensors()
            weights = model.checked_weights(tuned.store if tuned else None)
        check_memory(weights)
        pipeline = loader.load(weights, codec_weights, preparation)
    if trained and has_lora:
        lora = replicated(trained.lora(), devices)
        pipeline.params["lm"] = apply_lora(pipeline.params["lm"], lora)
    pipeline.adapter = trained
    return TTS(pipeline)


def load_pipeline(
    family: Family[Any],
    lm: tuple[Network, Weights],
    codec: tuple[Network, Weights],
    storage: WeightForm,
    kernels: str = "auto",
    attention: str = "auto",
    codec_device: Any = None,
    deployment: Deployment | None = None,
) -> Pipeline:
    """Load weights that are at hand and have been checked."""
    loader = PipelineLoader(
        family, lm[0], codec[0], storage, kernels, attention, codec_device, deployment
    )
    with loader.preparation() as preparation:
        return loader.load(lm[1], codec[1], preparation)


def load_lm(
    source: StrPath,
    *,
    dtype: str = "auto",
    quantize: str | None = None,
    mesh: MeshLike = None,
    revision: str | None = None,
    device_expert_layers: int | None = None,
    attention: str = "auto",
    kernels: str = "auto",
) -> LM:
    """Load a language model alone, from a folder or hub id as transformers saves it.

    The other arguments mean what they do for `load`.
    """
    storage = storage_for(dtype, quantize, device_expert_layers)
    devices, repository = make_mesh(mesh), open_repository(source, revision)
    storage = replace(storage, mesh=devices)
    check_choices(kernels, attention, dtype, devices)

    def check_memory(network: Network, weights: Weights | None) -> None:
        check_fit(repository.name, storage, _sizes(network, weights), devices_of(devices)[0])

    # The config alone shows an unknown type, or a size that cannot fit, before any download.
    from_config = read_architecture(repository.config())
    guessed = from_config.network(lambda: SafeTensors(repository))
    if repository.revision:
        check_memory(guessed, None)
    eos = read_eos(repository)
    with Preparation(kernels, attention, devices) as preparation:

        def start_on_a_guess() -> None:
            preparation.start(TokenHead(from_config.config, eos), guessed.abstract_params(storage))

        with repository.before_each_download(start_on_a_guess):
            tensors = SafeTensors(repository)
            architecture = read_architecture(repository.config(), tensors.names)
            network = architecture.network(lambda: tensors)
            weights = network.checked_tensors()
        check_memory(network, weights)
        head = TokenHead(architecture.config, eos)
        preparation.start(head, network.abstract_params(storage, weights))
        params = network.load(weights, storage)
        backend = preparation.finish()
    return LM(head, Runtime(params, Placement(devices, backend=backend), architecture.max_context))


@dataclass(frozen=True)
class OpenModel:
    """A model's configs, whether it is published or converted. No weight has been read."""

    family: Family[Any]
    conversion: Conversion | None

    @cached_property
    def lm(self) -> Network:
        return self.family.network("lm")

    @cached_property
    def codec(self) -> Network:
        return self.family.network("codec")

    @property
    def saved_mesh(self) -> Mesh | None:
        """The mesh that the model was converted for, if this process has the devices."""
        sizes = self.conversion and self.conversion.mesh
        fits = sizes and math.prod(mesh_sizes(sizes)) <= jax.local_device_count()
        return make_mesh(sizes) if sizes and fits else None

    def checked_weights(self, trained: OrbaxParams | None = None) -> Weights:
        return self.lm.checked_weights(trained or self.family.converted_weights)


def open_model(source: StrPath, revision: str | None, parts: Parts) -> OpenModel:
    repository = find_model(source, revision)
    if conversion := open_conversion(repository):
        repository = conversion.files
        parts = Parts(parts.codec or conversion.codec, parts.experts or conversion.experts)
    family = open_family(repository, parts)
    converted = conversion.lm if conversion else None
    return OpenModel(replace(family, given_parts=parts, converted_weights=converted), conversion)


def storage_for(dtype: str, quantize: str | None, expert_layers: int | None) -> WeightForm:
    if expert_layers is not None:
        expert_layers = Number(int, 0, MAX_COUNT).check("device_expert_layers", expert_layers)
    return WeightForm(dtype, quantize, expert_layers=expert_layers)


def _sizes(
    lm: Network, weights: Weights | None, beside: int = 0
) -> Callable[[WeightForm], Footprint]:
    def size_of(storage: WeightForm) -> Footprint:
        own = footprint(lm, storage, weights)
        return own._replace(device=own.device + beside)

    return size_of
