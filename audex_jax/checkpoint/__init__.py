"""Finding published checkpoints, reading them as they are, and writing them again.

Three modules lie at the top, because a user's family imports them:

- `names`: a `Source` says in which tensor a parameter is stored, and in what form.
- `tensors`: `SafeTensors` gives a checkpoint's tensors by name.
- `network`: a `Network` joins a Flax module to both, and `ints` describes the module's input.

The folders hold the rest, in the order in which a model meets them:

- `hub`: finding a model's files, in a folder or on the Hugging Face hub.
- `formats`: readers for JSON configs, safetensors, torch, GPTQ, orbax and PEFT adapters.
- `architectures`: the config readers and name tables that several models share.
- `loading`: validating the tensors, converting them and putting them on their devices.
- `saving`: adapters, converted models, exports and fingerprints.
"""
