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
# Training divides weights, gradients and the optimiser's state over `data` as well (FSDP).
FSDP_RULES = RULES | {"embed": "data"}
# Ming's solver runs these tens of times in a step, on few rows, so exchanges would cost the most.
WHOLE_ON_EACH_DEVICE = ("dit/", "aggregator/", "time/")
