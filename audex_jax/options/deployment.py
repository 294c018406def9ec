"""A loaded model's own defaults, and reading them from vllm-omni's deploy configs."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from audex_jax.common.errors import InputError, located
from audex_jax.common.files import StrPath
from audex_jax.common.text_files import read_text
from audex_jax.options.bounds import Number, optional_count
from audex_jax.options.schema import OPTIONS, Options
from audex_jax.options.validation import validate_options

# From vLLM's name for an option to ours.
VLLM_OPTIONS = {
    "max_tokens": "max_steps",
    "min_tokens": "min_steps",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "seed": "seed",
    "cfg_scale": "cfg_scale",
    "repetition_penalty": "repetition_penalty",
}
VLLM_DTYPES = {"auto": "auto", "bfloat16": "bfloat16", "float32": "float32", "float": "float32"}
FILTERS = ("top_k", "top_p", "min_p", "repetition_penalty")
GPU_SHARE = Number(float, 0, 1, excludes_low=True)
MAX_GPU_SHARE = 0.98
MAX_DEPTH = 4  # of the keys that are read; YAML can refer to itself

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deployment:
    """The defaults of a loaded model, where they are not the family's."""

    options: Options = field(default_factory=dict)
    is_for_sounds: bool = False
    dtype: str = "auto"
    max_context: int | None = None
    batch_size: int | None = None
    first_chunk_frames: int = 1
    chunk_frames: int = 25
    mesh: dict[str, int] | None = None
    devices: tuple[int, ...] = ()
    codec_device: int | None = None
    gpu_share: float | None = None
    ignored: tuple[str, ...] = ()  # the file's keys that have no meaning here

    def options_among(self, supported: Collection[str]) -> Options:
        """Return its options, without those that switch off a filter that is not `supported`."""
        options = dict(self.options)
        for name in FILTERS:
            if name not in supported and options.get(name) == OPTIONS[name].default:
                del options[name]
        return options

    def within(self, device_count: int) -> Self:
        """Return it without its devices, if it was written for more than `device_count`."""
        model_shards = self.mesh["model"] if self.mesh else 1
        last_device = max(model_shards - 1, self.codec_device or 0, *self.devices)
        if last_device < device_count:
            return self
        log.warning(
            "The deploy config's devices are ignored: it wants %d, of %d",
            last_device + 1,
            device_count,
        )
        return replace(self, mesh=None, devices=(), codec_device=None)


class _DeployFile:
    """The fields of a deploy config by dotted key. Reading one removes it from `unread`."""

    def __init__(self, path: StrPath) -> None:
        self.path = path
        document = _read_yaml(path)
        stages = document.get("stages") if isinstance(document, dict) else None
        if not isinstance(stages, list) or not all(isinstance(stage, dict) for stage in stages):
            raise InputError(f"{path} is not a vllm-omni deploy config: it has no list of stages")
        by_id = {str(stage.get("stage_id", index)): stage for index, stage in enumerate(stages)}
        if "0" not in by_id:
            raise InputError(f"{path} has no stage 0")
        self.unread = dict(_flatten({**document, "stages": by_id}))
        for stage_id in by_id:
            self.unread.pop(f"stages.{stage_id}.stage_id", None)

    def read(self, *keys: str) -> Any:
        """Return the value of the first of `keys` that is present, or None."""
        for key in keys:
            if key in self.unread:
                return self.unread.pop(key)
        return None

    def read_count(self, *keys: str) -> int | None:
        return optional_count(f"{self.path}: {keys[0]}", self.read(*keys))

    def read_connector_count(self, name: str) -> int | None:
        keys = [
            key for key in self.unread if key.startswith("connectors.") and key.endswith(f".{name}")
        ]
        return self.read_count(*keys) if keys else None

    def read_devices(self, stage: int) -> tuple[int, ...]:
        listed = self.read(f"stages.{stage}.devices", f"stages.{stage}.runtime.devices")
        if listed is None:
            return ()
        numbers = re.split(r"\s*,\s*", str(listed).strip(" []"))
        are_distinct = len(set(numbers)) == len(numbers)
        if not are_distinct or not all(re.fullmatch("[0-9]{1,4}", number) for number in numbers):
            raise InputError(f"{self.path}: devices should be like 0,1, not {listed!r:.40}")
        return tuple(map(int, numbers))

    def read_gpu_share(self, codec_has_its_own_gpu: bool) -> float | None:
        """Return the share for one process. In vllm-omni, each stage is a process with a share."""
        shares = []
        for stage in (0, 1):
            share = self.read(f"stages.{stage}.gpu_memory_utilization")
            if share is not None:
                shares.append(GPU_SHARE.check(f"{self.path}: gpu_memory_utilization", share))
        if not shares:
            return None
        total = max(shares) if codec_has_its_own_gpu else sum(shares)
        return round(min(total, MAX_GPU_SHARE), 4)

    def read_options(self) -> Options:
        prefix = "stages.0.default_sampling_params"
        options = {
            ours: self.read(f"{prefix}.{theirs}", f"{prefix}.extra_args.{theirs}")
            for theirs, ours in VLLM_OPTIONS.items()
        }
        if options["top_k"] == -1:  # vLLM's way to switch it off
            options["top_k"] = 0
        with located(str(self.path)):
            return validate_options(options)

    def read_dtype(self) -> str:
        dtype = str(self.read("stages.0.dtype", "dtype") or "auto")
        if dtype not in VLLM_DTYPES:
            raise InputError(
                f"{self.path}: dtype {dtype} is not supported; use bfloat16 or float32"
            )
        return VLLM_DTYPES[dtype]


def read_deploy_config(path: StrPath) -> Deployment:
    """Read a vllm-omni deploy config, whose stage 0 is the language model and 1 the codec."""
    file = _DeployFile(path)
    devices = file.read_devices(stage=0)
    codec_devices = file.read_devices(stage=1)
    model_shards = file.read_count("stages.0.tensor_parallel_size", "tensor_parallel_size") or 1
    starts_at_another_device = bool(devices) and devices[0] != 0
    needs_mesh = model_shards > 1 or starts_at_another_device
    uses_only_device_0 = not any(devices + codec_devices)
    codec_device = None if uses_only_device_0 or not codec_devices else codec_devices[0]
    codec_has_its_own_gpu = bool(codec_devices) and codec_devices[0] not in (devices or (0,))
    pipeline = str(file.read("pipeline"))
    samples_text = pipeline.endswith("_thinker_only")
    first_chunk_frames = file.read_connector_count("initial_codec_chunk_frames")
    chunk_frames = file.read_connector_count("codec_chunk_frames")
    return Deployment(
        options={} if samples_text else file.read_options(),
        is_for_sounds=pipeline.endswith("_tta"),
        dtype=file.read_dtype(),
        max_context=file.read_count("stages.0.max_model_len"),
        batch_size=file.read_count("stages.0.max_num_seqs"),
        first_chunk_frames=first_chunk_frames or Deployment.first_chunk_frames,
        chunk_frames=chunk_frames or Deployment.chunk_frames,
        mesh={"model": model_shards} if needs_mesh else None,
        devices=devices,
        codec_device=codec_device,
        gpu_share=file.read_gpu_share(codec_has_its_own_gpu),
        ignored=tuple(file.unread),
    )


def _read_yaml(path: StrPath) -> Any:
    import yaml

    try:
        return yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def _flatten(fields: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(value, dict) and prefix.count(".") < MAX_DEPTH:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
