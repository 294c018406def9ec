"""The default speaker, which OuteTTS's authors publish in their Apache-2.0 package."""

import json
import zipfile
from functools import cache

from audex_jax.common.errors import CheckpointError
from audex_jax.data.voices import Voice, load_voice

NAME = "en-female-1-neutral"
PACKAGE = (
    "https://files.pythonhosted.org/packages/1b/ea/"
    "980e108960caeacc6de1cbf5d5ba61a74b86869ac56bb1321eb18706f1b0/outetts-0.4.4-py3-none-any.whl"
)
SHA256 = "68815ccf063c33c11ed62292dc41fa7c0e5d37e28976b9504a0e82f0972cc32c"


@cache
def default_speaker() -> Voice:
    """Read the speaker from the authors' wheel, which is downloaded once."""
    import pooch

    try:
        package = pooch.retrieve(PACKAGE, SHA256, path=pooch.os_cache("audex-jax"))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot download the speaker {NAME}: {error}") from None
    with zipfile.ZipFile(package) as files:
        profile = files.read(f"outetts/version/v3/default_speakers/json/{NAME}.json")
    return load_voice(json.loads(profile))


# The authors' docs write the name in capitals.
PUBLISHED = {NAME: default_speaker, NAME.upper(): default_speaker}
