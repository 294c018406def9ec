"""`load` and `load_lm`."""

import logging
from dataclasses import replace

from audex_jax.checkpoint.architectures import read_architecture, read_eos
from audex_jax.checkpoint.repository import open_repository
from audex_jax.checkpoint.tensors import SafeTensors
from audex_jax.engine.devices import MeshLike, check_precision, make_mesh, use_compile_cache
from audex_jax.engine.options import POSITIVE_COUNT
from audex_jax.engine.runtime import Runtime
from audex_jax.families import DEFAULT_MODEL, find_model, open_family
from audex_jax.families.base import Parts
from audex_jax.files import StrPath
from audex_jax.lm import LM
from audex_jax.presets import Deployment, read_deploy_config
from audex_jax.recognition.whisper import DEFAULT_WHISPER
from audex_jax.tts import TTS
from sampling.token_task import TokenTask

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
) -> TTS:
    """Load a speech model by alias, hub id or folder. Its family is read from its files.

    `codec` overrides a codec that is published separately. `deploy_config` is a vllm-omni YAML
    file, whose settings become the defaults. `aligner` is the Whisper that times the words of an
    OuteTTS reference clip. `experts` is a Drama release whose FP8 experts replace a conversion's.
    """
    check_precision(dtype, quantize)
    deployment = Deployment() if deploy_config is None else read_deploy_config(deploy_config)
    if deployment.ignored:
        log.warning("%s: ignoring %s", deploy_config, ", ".join(deployment.ignored))
    if max_context is not None:
        max_context = POSITIVE_COUNT.check("max_context", max_context)
    devices = make_mesh(mesh)

    family = open_family(find_model(source, revision), Parts(codec, experts))
    context = max_context or deployment.max_context or family.config.max_context
    family = replace(family, config=replace(family.config, max_context=context), aligner=aligner)
    networks = {name: family.network(name) for name in ("codec", "lm")}
    tensors = {name: network.checked_tensors() for name, network in networks.items()}
    use_compile_cache()
    dtype = deployment.dtype if dtype == "auto" else dtype
    params = {
        name: network.load(tensors[name], dtype, devices) for name, network in networks.items()
    }
    return TTS(family, params, devices, deployment)


def load_lm(
    source: StrPath,
    *,
    dtype: str = "auto",
    quantize: str | None = None,
    mesh: MeshLike = None,
    revision: str | None = None,
) -> LM:
    """Load a language model alone, from a folder or hub id as transformers saves it."""
    check_precision(dtype, quantize)
    devices, repository = make_mesh(mesh), open_repository(source, revision)
    read_architecture(repository.config())  # an unknown type fails before any weights are fetched
    tensors = SafeTensors(repository)
    architecture = read_architecture(repository.config(), tensors.names)
    network = architecture.network(lambda: tensors)
    params = network.load(network.checked_tensors(), dtype, devices)
    use_compile_cache()
    task = TokenTask(architecture.config, read_eos(repository))
    return LM(task, Runtime(params, devices, architecture.max_context))
