"""Sampling a patch of latents by flow matching, with the whole solver inside the step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from modeling.config import BackboneConfig
from modeling.models.flow_lm import FlowLM, FlowRows, NotText
from modeling.sequences import length_mask, take_window
from modeling.weights import Params, call
from sampling.guidance import apply_guidance
from sampling.scoring import NLL, Batch, log_probability
from sampling.settings import Hooks, SamplerSpec, Settings, Stop
from sampling.step import Sample

Patch = Float[Array, "B patch L"]
History = Float[Array, "B H L"]

# The authors' grids, in 32nds, crowd the steps where the flow bends most. Others are even.
GRIDS = {
    5: (0, 2, 4, 8, 16, 32),
    6: (0, 2, 4, 6, 8, 16, 32),
    7: (0, 2, 4, 6, 8, 16, 24, 32),
    10: (0, 2, 4, 6, 8, 12, 16, 20, 24, 28, 32),
    12: (0, 2, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32),
    16: (0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32),
}


def time_grid(steps: int) -> Float[np.ndarray, " steps+1"]:
    """Return the solver's times, from 0 at the noise to 1."""
    marks = np.array(GRIDS[steps]) / 32 if steps in GRIDS else np.linspace(0, 1, steps + 1)
    return (1 - np.cos(np.pi / 2 * marks)).astype(np.float32)


def solve(
    velocity: Callable[[Patch, Float[Array, "2*B D"]], Float[Array, "2 B patch L"]],
    start: Patch,
    leads: Float[Array, "steps 2*B D"],
    kicks: Float[Array, "steps B patch L"],
    settings: Settings,
    step: Int[Array, " B"] | int = 0,
    hooks: Hooks | None = None,
) -> Float[Array, "steps B patch L"]:
    """Integrate the flow from `start`, and return the patch after each Euler step.

    `leads` condition `velocity` at each step. `kicks` are standard normal noise, which is added
    between steps and not after the last.
    """
    slot_settings, slot_step = jax.tree.map(
        lambda value: jnp.broadcast_to(value, len(start)), (settings.replace(noise=None), step)
    )
    sigma = jnp.reshape(settings.sigma, (-1, 1, 1))
    temperature = jnp.reshape(settings.temperature, (-1, 1, 1))
    times = jnp.asarray(time_grid(len(kicks)))

    def advance(patch: Patch, inputs: tuple[Array, Array, Array, Patch]) -> tuple[Patch, Patch]:
        lead, time, dt, kick = inputs
        guide = jax.vmap(partial(apply_guidance, hooks=hooks or Hooks(), time=time))
        cond, uncond = velocity(patch, lead)
        drift = guide(cond, uncond, slot_settings, slot_step)
        patch += dt * drift + sigma * jnp.sqrt(temperature * dt) * kick
        return patch, patch

    inputs = (leads, times[:-1], jnp.diff(times), kicks.at[-1].set(0))
    _, patches = jax.lax.scan(advance, start, inputs)
    return patches


@dataclass(frozen=True)
class FlowHead:
    """The head of a flow-matching model. A row is a token, a patch of latents or a speaker.

    The carry is the latest latents, oldest first, with zeros before the start.
    """

    model: FlowLM

    @property
    def backbone(self) -> BackboneConfig:
        return self.model.config.backbone

    @property
    def logits_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def patch_shape(self) -> tuple[int, int]:
        return self.model.flow.patch, self.model.flow.latent_width

    def init_carry(self, slots: int, capacity: int, spec: SamplerSpec) -> History:
        flow = self.model.flow
        return jnp.zeros((slots, flow.history, flow.latent_width), jnp.float32)

    def embed(self, params: Params, rows: FlowRows) -> Float[Array, "B branches T D"]:
        return call(self.model, params, rows, method="embed")

    def prefill(
        self,
        params: Params,
        carry: History,
        hidden: Array,
        rows: FlowRows,
        n_valid: Int[Array, " B"],
    ) -> History:
        """Slide the history past the patches among `rows`."""
        slots, history_length, latent_width = carry.shape
        patch_length = self.model.flow.patch
        token = rows.token[:, 0]
        latents = rows.patch[:, 0].reshape(slots, -1, latent_width)
        is_patch = (token == NotText.PATCH) & length_mask(n_valid, token.shape[1])
        n_patches = jnp.sum(is_patch, axis=1)

        # The patches of a prompt are its last rows, so those of a chunk are too. A window of two
        # copies rolls them to the front.
        doubled = jnp.tile(latents, (1, 2, 1))
        patches = take_window(doubled, (n_valid - n_patches) * patch_length, latents.shape[1])
        joined = jnp.concatenate([carry, patches], axis=1)
        return take_window(joined, n_patches * patch_length, history_length)

    def sample(
        self,
        params: Params,
        carry: History,
        hidden: Float[Array, "B branches D"],
        row: FlowRows,
        settings: Settings,
        keys: PRNGKeyArray,
        step: Int[Array, " B"],
        spec: SamplerSpec,
    ) -> Sample:
        last = jax.tree.map(lambda leaf: leaf[:, :, None], row)
        history = self.prefill(params, carry, hidden, last, jnp.ones_like(step))
        hidden, *negative = jnp.unstack(hidden, axis=1)
        shape = (1 + spec.solver_steps, *row.patch.shape[2:])
        noise = jax.vmap(lambda key: jax.random.normal(key, shape), out_axes=1)(keys)
        start = noise[0] if settings.noise is None else settings.noise[jnp.arange(len(step)), step]

        apply = partial(call, self.model, params)
        leads = apply(time_grid(spec.solver_steps)[:-1], hidden, *negative, method="leads")

        def velocity(patch: Patch, lead: Float[Array, "2*B D"]) -> Float[Array, "2 B patch L"]:
            return apply(patch, lead, history, method="velocity")

        patch = solve(velocity, start, leads, noise[1:], settings, step, spec.hooks)[-1]
        stop_probability = jax.nn.softmax(apply(hidden, method="stop_logits"))[:, 1]
        is_finite = jnp.isfinite(patch.sum(axis=(1, 2)) + stop_probability)
        stops = (step >= settings.min_steps) & (stop_probability > settings.stop_threshold)
        no_speaker = jnp.zeros_like(row.speaker[:, 0])
        sampled = FlowRows(jnp.full_like(step, NotText.PATCH), patch, no_speaker, stop_probability)
        stop = jnp.select([~is_finite, stops], [Stop.NOT_FINITE, Stop.EOS])
        return Sample(history, sampled, stop)

    def nll(self, params: Params, hidden: Float[Array, "B T-1 D"], batch: Batch) -> NLL:
        """Return the velocity's squared error at a random point on each patch's straight path."""
        flow = self.model.flow
        slots, length, _ = hidden.shape
        is_patch = (batch.rows.token == NotText.PATCH)[..., None, None]
        latents = jnp.where(is_patch, batch.rows.patch, 0).reshape(slots, -1, flow.latent_width)
        latents = jnp.pad(latents, ((0, 0), (flow.history, 0), (0, 0)))
        history_starts = flow.patch * np.arange(1, length + 1)
        history = latents[:, history_starts[:, None] + np.arange(flow.history)]

        def random_point(key: PRNGKeyArray, step: Int[Array, ""]) -> tuple[Array, Array]:
            start_key, time_key = jax.random.split(jax.random.fold_in(key, step))
            start = jax.random.normal(start_key, (flow.patch, flow.latent_width))
            return start, jax.random.uniform(time_key)

        # Noise depends on the step, and not on the prompt's length or the padding.
        steps = jnp.cumsum(batch.loss_mask[:, 1:], axis=1)
        keys = jax.random.wrap_key_data(batch.seed, impl="threefry2x32")
        start, time = jax.vmap(jax.vmap(random_point, (None, 0)))(keys, steps)
        path = batch.rows.patch[:, 1:] - start
        condition = jnp.where(batch.is_null[:, None, None], 0, hidden)
        point = start + time[..., None, None] * path
        inputs = (point, time, condition, history)
        flat = (jax.lax.collapse(x, 0, 2) for x in inputs)
        velocity = call(self.model, params, *flat, method="one_velocity").reshape(path.shape)
        error = jnp.mean((velocity - path) ** 2, axis=(2, 3))

        is_last = (steps == steps[:, -1:]) & batch.ends[:, None]
        stop_logits = call(self.model, params, hidden, method="stop_logits")
        return NLL(error, -log_probability(stop_logits, is_last.astype(int)))
