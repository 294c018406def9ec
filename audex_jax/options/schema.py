"""Tables of the options of `speak`, all derived from their declarations."""

from typing import Any

from audex_jax.options.bounds import Number, Switch
from audex_jax.options.speech import SpeechOptions
from sampling.declarations import Declaration, Group, Scope, declarations_of
from sampling.settings import Settings

# Options by name, as they are passed to `speak` or stored in JSON.
Options = dict[str, Any]

_DECLARED = declarations_of(Settings) | declarations_of(SpeechOptions)
# In the order of their groups, which is also that of a sweep's axes on the command line.
OPTIONS: dict[str, Declaration] = {
    name: declaration
    for group in Group
    for name, declaration in _DECLARED.items()
    if declaration.group is group
}


def _bounds_of(declaration: Declaration) -> Number | Switch:
    if declaration.kind is bool:
        return Switch()
    assert declaration.kind
    return Number(declaration.kind, declaration.low, declaration.high, declaration.excludes_low)


def _defaults_of(scope: Scope) -> Options:
    return {name: option.default for name, option in _DECLARED.items() if option.scope & scope}


SCALARS = {name: _bounds_of(option) for name, option in OPTIONS.items() if option.kind}
VOICE_OPTIONS = tuple(name for name, option in OPTIONS.items() if option.group is Group.VOICE)
REQUEST_OPTIONS = tuple(_defaults_of(Scope.REQUEST))
# With the one value of each that a stream allows.
NEEDS_WHOLE_AUDIO = {
    name: option.default for name, option in OPTIONS.items() if not option.can_stream
}

# What `Family.defaults` is built from. A sweep's labels, and so the names of its folders, list
# options in the order of these keys, in which `split` leads the others for audio.
SAMPLER_DEFAULTS = _defaults_of(Scope.TOKENS)
GUIDANCE_DEFAULTS = _defaults_of(Scope.GUIDANCE)
CLONING_DEFAULTS = _defaults_of(Scope.CLONING)
_AUDIO_DEFAULTS = {"split": OPTIONS["split"].default} | _defaults_of(Scope.AUDIO)
SPEECH_DEFAULTS = _AUDIO_DEFAULTS | _defaults_of(Scope.SPEECH)
SOUND_DEFAULTS = _AUDIO_DEFAULTS | {"split": False}  # a caption describes one sound


def scalars_in(options: Options) -> Options:
    """Return the scalar options that are set."""
    return {name: value for name, value in options.items() if name in SCALARS and value is not None}
