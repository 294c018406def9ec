"""One table from logical axes to a (`data`, `model`) mesh."""

MESH_AXES = ("data", "model")
# An axis that is not listed is replicated.
RULES = {
    "slots": "data",
    "heads": "model",
    "kv_heads": "model",
    "groups": "model",
    "mlp": "model",
    "experts": "model",
    "vocab": "model",
}
