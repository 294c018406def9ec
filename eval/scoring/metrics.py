"""Which metrics an evaluation measures, besides the error rates."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax

from audex_jax.audio.speaker_embedding import OnnxEmbedder
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.common.functions import Function, identity_of, name_of
from audex_jax.common.provenance import Provenance
from audex_jax.metrics import ERROR_RATES, Metric, metric_named, similarity_by, users_metric
from audex_jax.metrics.similarity import Embed
from audex_jax.options.schema import SCALARS
from eval.records import MetricInfo
from eval.scoring.judges import provenance_of
from eval.scoring.protocols import COUNT_NAMES

MetricsLike = str | Function | Iterable[str | Function] | Mapping[str, str | Function] | None
# The other columns of the tables.
RESERVED_NAMES = {
    *("label", "utterances", "id", "text", "transcript", "stop_reason", "flags", "takes", "audio"),
    *("seconds", "take_seed", "share_above_50", *ERROR_RATES, *COUNT_NAMES, *SCALARS),
}


@dataclass(frozen=True)
class Measure:
    """A metric, and what is known of it. Asking for that loads the metric."""

    metric: Metric
    built_in: str | None = None

    @cached_property
    def description(self) -> str:
        function = self.metric.function
        return self.metric.prepare() or (name_of(function) if function else "built in")

    @property
    def identity(self) -> str:
        function = self.metric.function
        if function is None:
            return f"{self.metric.name} {self.description}"
        # A lambda has no name but the one that it was given here.
        return identity_of(function).replace("<lambda>", self.metric.name)

    @property
    def info(self) -> MetricInfo:
        return MetricInfo(self.description, self.identity, self.built_in)

    @cached_property
    def provenance(self) -> Provenance:
        if self.metric.function:
            return provenance_of(self.metric.function)
        return Provenance(name=self.identity, device=jax.local_devices()[0].device_kind)


def measures_for(metrics: MetricsLike, similarity: StrPath | Embed | None) -> dict[str, Measure]:
    """By name, from the arguments of `eval.run`."""
    measures: dict[str, Measure] = {}
    for name, wanted in _entries(metrics):
        if callable(wanted):
            measure = Measure(users_metric(wanted, name))
        elif isinstance(wanted, str):
            measure = Measure(metric_named(wanted), built_in=wanted)
        else:
            raise InputError(f"a metric should be a name or a function, not {wanted!r:.40}")
        name = measure.metric.name if name is None else name
        is_clear = isinstance(name, str) and name.strip() and name[0] not in "+-<"
        if not is_clear or name in RESERVED_NAMES or (name in measures and callable(wanted)):
            raise InputError(f"a metric cannot be called {name!r}; give {{name: function}}")
        measures[name] = measure
    if callable(embed := similarity):
        measures["similarity"] = Measure(replace(similarity_by(lambda: embed), function=embed))
    elif similarity is not None:
        measures["similarity"] = Measure(similarity_by(lambda: OnnxEmbedder(str(similarity))))
    return measures


def needs_reference(measures: Mapping[str, Measure]) -> bool:
    return any(measure.metric.needs_reference for measure in measures.values())


def _entries(metrics: MetricsLike) -> Iterator[tuple[Any, Any]]:
    """Each metric, after the name that it was given or else None."""
    if isinstance(metrics, Mapping):
        yield from metrics.items()
    elif isinstance(metrics, Iterable) and not isinstance(metrics, str):
        for nested in metrics:
            yield from _entries(nested)
    elif metrics is not None and metrics not in ERROR_RATES:  # those are always measured
        yield None, metrics
