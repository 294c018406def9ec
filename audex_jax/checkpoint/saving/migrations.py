"""What earlier releases hashed into a fingerprint, so that work stored under one still opens.

Adapters and converted models have had only one format, and need no migration.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from modeling.rotary import Table


def earlier_config_fields(configs: Sequence[Any]) -> list[Any]:
    """Each value that an earlier release may have hashed in place of `astuple(configs[0])`.

    Earlier releases differed in two ways, alone or together. They hashed `max_context` as the
    user gave it, which is how the configs after the first have it. And they hashed rotary tables
    as NumPy computes them, whose last bit differs with AVX-512.
    """
    config, *with_user_context = configs
    earlier = [_astuple_with_numpy_tables(config)]
    for other in with_user_context:
        earlier.append(dataclasses.astuple(other))
        earlier.append(_astuple_with_numpy_tables(other))
    return earlier


def _astuple_with_numpy_tables(value: Any) -> Any:
    if isinstance(value, Table):
        return getattr(value, "by_numpy", value)  # `dataclasses.asdict` does not copy it
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    if type(value) is tuple:
        return tuple(_astuple_with_numpy_tables(item) for item in value)
    return value
