"""`load` and `load_lm`."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from audex_jax.api.lm import LM
from audex_jax.api.opening import OpenModel, open_model, weight_form_for
from audex_jax.api.pipeline_loader import PipelineLoader
from audex_jax.api.preparation import Preparation
from audex_jax.api.speaking import SpeakArguments
from audex_jax.api.tts import TTS
from audex_jax.api.workload import Workload, as_workload
from audex_jax.backend.devices import (
    MeshLike,
    claim_gpu_share,
    find_device,
    join_slurm_for,
    make_mesh,
)
from audex_jax.backend.placement import Placement
from audex_jax.backend.selection import check_choices, devices_of
from audex_jax.checkpoint.architectures import read_architecture, read_eos
from audex_jax.checkpoint.hub.repository import open_repository
from audex_jax.checkpoint.loading.footprints import check_fit, footprint
from audex_jax.checkpoint.loading.reader import Weights
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.checkpoint.network import Network
from audex_jax.checkpoint.saving.adapters import apply_lora, replicated
from audex_jax.checkpoint.saving.base_weights import BaseWeights
from audex_jax.checkpoint.saving.stored_adapter import (
    StoredLora,
    full_finetuning_of,
    open_adapter,
    open_peft_adapter,
)
from audex_jax.checkpoint.tensors import SafeTensors
from audex_jax.common.files import StrPath
from audex_jax.engine.runtime import Runtime
from audex_jax.families import DEFAULT_MODEL
from audex_jax.families.base import Family, Parts
from audex_jax.options.bounds import optional_count
from audex_jax.options.deployment import Deployment, read_deploy_config
from audex_jax.recognition.whisper import DEFAULT_WHISPER
from audex_jax.synthesis.pipeline import Origin, Pipeline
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
        adapter: The folder of a training run, of one of its checkpoints, or of a PEFT adapter.
        kernels: Whether a GPU runs the engine's own kernels: `auto`, `off` or `interpret`.
        fsdp: Divide the weights over the mesh's `data` axis too. Each pass then gathers them.
        precompile: What you will speak first, as `speak_many` takes it. Its programs are compiled
            while the weights download and load.
    """
    workload = as_workload(precompile)
    form = weight_form_for(dtype, quantize, device_expert_layers)
    max_context = optional_count("max_context", max_context)
    deployment = _read_deployment(deploy_config)
    join_slurm_for(mesh)
    deployment = deployment.within(jax.local_device_count())
    devices = make_mesh(deployment.mesh, deployment.devices) if mesh is None else make_mesh(mesh)
    if codec_device is None:
        codec_device = deployment.codec_device
    codec_device = find_device(codec_device, "codec_device")

    model = open_model(source, revision, Parts(codec, experts, aligner))
    devices = devices or model.saved_mesh
    if codec_device is None and devices:
        codec_device = devices_of(devices)[0]
    dtype = deployment.dtype if dtype == "auto" else dtype
    form = replace(form, dtype=dtype, mesh=devices, fsdp=bool(fsdp))
    check_choices(kernels, attention, dtype, devices)

    config = model.family.config
    config = replace(
        config, max_context=max_context or deployment.max_context or config.max_context
    )
    run = None if adapter is None else open_adapter(adapter, model.family.name)
    full_run = full_finetuning_of(run, model.family.name) if run else None
    base = full_run.as_base(model.lm) if full_run else model.checkpoint
    origin = Origin(
        published_config=model.family.config,
        checkpoint=model.checkpoint,
        base=base,
        parts=model.parts,
        dtype=dtype,
        base_adapter=full_run.folder if full_run else None,
        adapter=run,
    )
    loader = PipelineLoader(
        family=replace(model.family, config=config),
        lm=model.lm,
        codec=model.codec,
        form=form,
        kernels=kernels,
        attention=attention,
        codec_device=codec_device,
        deployment=deployment,
        origin=origin,
    )
    if not isinstance(run, StoredLora):
        return TTS(_download_and_load(model, loader, base, workload))
    factors = run.read(model.lm, base)
    # A LoRA changes every program of the language model, so none is compiled ahead.
    pipeline = _download_and_load(model, loader, base, workload=None, lora=run)
    pipeline.params["lm"] = apply_lora(pipeline.params["lm"], replicated(factors, devices))
    return TTS(pipeline)


def _read_deployment(deploy_config: StrPath | None) -> Deployment:
    """Read a deploy config, and claim its share of the GPU, which must come before JAX starts."""
    if deploy_config is None:
        return Deployment()
    deployment = read_deploy_config(deploy_config)
    if deployment.ignored:
        log.warning("%s: ignoring %s", deploy_config, ", ".join(deployment.ignored))
    if deployment.gpu_share:
        claim_gpu_share(deployment.gpu_share)
    return deployment


def _download_and_load(
    model: OpenModel,
    loader: PipelineLoader,
    base: BaseWeights,
    workload: Workload | None,
    lora: StoredLora | None = None,
) -> Pipeline:
    """Load the weights `base` and the codec, if they fit the memory and suit any `lora`."""
    repository = model.family.repository
    if repository.revision and not model.conversion:  # before the weights are downloaded
        loader.check_memory(None)
    with loader.preparation(workload) as preparation:
        with repository.before_each_download(partial(loader.start_on_a_guess, preparation)):
            codec_weights = model.codec.checked_tensors()
            lm_weights = model.lm.checked_weights(base.saved)
        if lora:
            lora.check_base(base)
        loader.check_memory(lm_weights)
        pipeline = loader.load(lm_weights, codec_weights, preparation)
    base.note_loaded(pipeline.params["lm"])
    return pipeline


def load_pipeline(
    family: Family[Any],
    lm: tuple[Network, Weights],
    codec: tuple[Network, Weights],
    form: WeightForm,
    kernels: str = "auto",
    attention: str = "auto",
    codec_device: Any = None,
    deployment: Deployment | None = None,
) -> Pipeline:
    """Load weights that are at hand and have been checked."""
    loader = PipelineLoader(
        family, lm[0], codec[0], form, kernels, attention, codec_device, deployment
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
    adapter: StrPath | None = None,
) -> LM:
    """Load a language model alone, from a folder or hub id as transformers saves it.

    `adapter` is the folder of a PEFT adapter. The other arguments mean what they do for `load`.
    """
    form = weight_form_for(dtype, quantize, device_expert_layers)
    devices = make_mesh(mesh)
    repository = open_repository(source, revision)
    form = replace(form, mesh=devices)
    check_choices(kernels, attention, dtype, devices)
    lora = None if adapter is None else open_peft_adapter(adapter)

    def check_memory(network: Network, weights: Weights | None) -> None:
        size_of = partial(footprint, network, weights=weights)
        check_fit(repository.name, form, size_of, devices_of(devices)[0])

    # The config alone shows an unknown type, or a size that cannot fit, before any download.
    from_config = read_architecture(repository.config())
    guessed = from_config.network(lambda: SafeTensors(repository))
    if repository.revision:
        check_memory(guessed, None)
    eos = read_eos(repository)
    with Preparation(kernels, attention, devices) as preparation:

        def start_on_a_guess() -> None:
            preparation.start(TokenHead(from_config.config, eos), guessed.abstract_params(form))

        with repository.before_each_download(start_on_a_guess):
            tensors = SafeTensors(repository)
            architecture = read_architecture(repository.config(), tensors.names)
            network = architecture.network(lambda: tensors)
            weights = network.checked_tensors()
        check_memory(network, weights)
        factors = {}
        if lora:
            base = BaseWeights(network)
            factors = lora.read(network, base)
            lora.check_base(base)
        head = TokenHead(architecture.config, eos)
        preparation.start(head, network.abstract_params(form, weights))
        params = apply_lora(network.load(weights, form), replicated(factors, devices))
        backend = preparation.finish()
    return LM(head, Runtime(params, Placement(devices, backend=backend), architecture.max_context))
