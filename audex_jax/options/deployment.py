"""A loaded model's own defaults, and reading them from vllm-omni's deploy configs."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.common.text_files import read_text
from audex_jax.options.presets import checked_in
from audex_jax.options.schema import Number, Options, optional_count

VLLM_OPTIONS = {
    "max_tokens": "max_steps",
    "min_tokens": "min_steps",
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed", "cfg_scale")},
    "repetition_penalty": "repetition_penalty",
}
OFF = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
SHARE = Number(float, 0, 1, excludes_low=True)
VLLM_DTYPES = {"auto": "auto", "bfloat16": "bfloat16", "float32": "float32", "float": "float32"}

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
    ignored: tuple[str, ...] = ()

    def options_among(self, supported: Collection[str]) -> Options:
        """A model that lacks a filter has it off already."""
        return {k: v for k, v in self.options.items() if k in supported or v != OFF.get(k)}

    def within(self, device_count: int) -> Self:
        """A file written for a larger machine still gives its other settings."""
        width = self.mesh["model"] if self.mesh else 1
        if (wanted := 1 + max(width - 1, self.codec_device or 0, *self.devices)) <= device_count:
            return self
        log.warning(
            "The deploy config's devices are ignored: it wants %d, of %d", wanted, device_count
        )
        return replace(self, mesh=None, devices=(), codec_device=None)


def read_deploy_config(path: StrPath) -> Deployment:
    import yaml

    try:
        document = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    stages = document.get("stages") if isinstance(document, dict) else None
    if not isinstance(stages, list) or not all(isinstance(stage, dict) for stage in stages):
        raise InputError(f"{path} is not a vllm-omni deploy config: it has no list of stages")
    by_id = {str(stage.get("stage_id", index)): stage for index, stage in enumerate(stages)}
    if "0" not in by_id:
        raise InputError(f"{path} has no stage 0")
    unread = dict(_flattened({**document, "stages": by_id}))
    for stage in by_id:
        unread.pop(f"stages.{stage}.stage_id", None)

    def take(*keys: str) -> Any:
        """The first of the keys that is present, which then counts as read."""
        return next((unread.pop(key) for key in keys if key in unread), None)

    def count(*keys: str) -> Any:
        return optional_count(f"{path}: {keys[0]}", take(*keys)) if keys else None

    def chunk(name: str) -> Any:
        keys = [key for key in unread if key.startswith("connectors.") and key.endswith(f".{name}")]
        return count(*keys)

    def devices_of(stage: str) -> tuple[int, ...]:
        listed = take(f"stages.{stage}.devices", f"stages.{stage}.runtime.devices")
        numbers = [] if listed is None else re.split(r"\s*,\s*", str(listed).strip(" []"))
        are_distinct = len(set(numbers)) == len(numbers)
        if not are_distinct or not all(re.fullmatch("[0-9]{1,4}", n) for n in numbers):
            raise InputError(f"{path}: devices should be like 0,1, not {listed!r:.40}")
        return tuple(map(int, numbers))

    devices, codec_devices = devices_of("0"), devices_of("1")
    width = count("stages.0.tensor_parallel_size", "tensor_parallel_size") or 1
    # There each stage is a process with a share of its own. Here they are one process.
    shares = [
        SHARE.check(f"{path}: gpu_memory_utilization", share)
        for stage in ("0", "1")
        if (share := take(f"stages.{stage}.gpu_memory_utilization")) is not None
    ]
    is_apart = bool(codec_devices) and codec_devices[0] not in (devices or (0,))
    sampling, pipeline = "stages.0.default_sampling_params", str(take("pipeline"))
    options = {
        ours: take(f"{sampling}.{theirs}", f"{sampling}.extra_args.{theirs}")
        for theirs, ours in VLLM_OPTIONS.items()
        if not pipeline.endswith("_thinker_only")  # its sampling is that of text
    }
    if options.get("top_k") == -1:  # vLLM's way to switch it off
        options["top_k"] = 0
    dtype = str(take("stages.0.dtype", "dtype") or "auto")
    if dtype not in VLLM_DTYPES:
        raise InputError(f"{path}: dtype {dtype} is not supported; use bfloat16 or float32")
    return Deployment(
        options=checked_in(path, options),
        is_for_sounds=pipeline.endswith("_tta"),
        dtype=VLLM_DTYPES[dtype],
        max_context=count("stages.0.max_model_len"),
        batch_size=count("stages.0.max_num_seqs"),
        first_chunk_frames=chunk("initial_codec_chunk_frames") or Deployment.first_chunk_frames,
        chunk_frames=chunk("codec_chunk_frames") or Deployment.chunk_frames,
        mesh={"model": width} if width > 1 or devices[:1] not in ((), (0,)) else None,
        devices=devices,
        codec_device=codec_devices[0] if codec_devices and any(devices + codec_devices) else None,
        gpu_share=round(min((max if is_apart else sum)(shares), 0.98), 4) if shares else None,
        ignored=tuple(unread),
    )


def _flattened(fields: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(value, dict) and prefix.count(".") < 4:  # YAML can refer to itself
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
