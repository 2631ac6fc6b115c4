"""Drives the update from the host: folds calls into micro-batches and adds up their gradients.

Advantages come first; then whole groups are dealt into mini-batches. A mini-batch has one denominator, its sampled
tokens, however it is split over rows and devices. With no KL term, calls with no advantage skip the backward pass but
stay in the denominator.

With importance weights, PPO's ratio starts from the trainer's own log-probabilities, and each token is weighed by
trainer over sampler, up to the cap. With several mini-batches that costs one more forward pass.
"""

import collections
import concurrent.futures
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, NamedTuple

import jax
import numpy as np

from mmpo_jax import background, kernels
from mmpo_jax.algorithms.credit import Sample
from mmpo_jax.backends.engine.scoring import blank_batches, micro_batches, pack_evenly, score_rows
from mmpo_jax.backends.engine.weights import restack
from mmpo_jax.kernels.arrays import Array, Scalar
from mmpo_jax.models import Decoder
from mmpo_jax.models.sharding import row_shards
from mmpo_jax.models.weights import Tree
from mmpo_jax.training import update
from mmpo_jax.training.update import Objective, Optimizer, TrainState

_MicroGradient = tuple[Tree, dict[str, Scalar], Annotated[Array, "R E"]]


class MiniBatch(NamedTuple):
    """One optimiser step's work."""

    rows: list[kernels.Rows]  # its micro-batches
    tokens: int  # the loss's one denominator: all sampled tokens, those of skipped calls too
    tokens_dense: int  # what its calls would take as separate sequences


@dataclasses.dataclass(frozen=True)
class Learner:
    model: Decoder
    frozen: Tree
    objective: Objective
    optimizer: Optimizer
    row_tokens: int = 2048  # each device's token budget in a micro-batch; a longer call still gets a row
    importance_cap: float = 0.0
    side_by_side: int = 1  # micro-batches that run at once, for one CPU device. It changes no result

    def start(self, trained: Tree) -> TrainState:
        return update.start(self.model, self.optimizer, trained, keep_reference=self.objective.kl > 0)

    def fold(self, groups: Sequence[Sequence[Sample]]) -> MiniBatch:
        samples = [sample for group in groups for sample in group]
        tokens = sum(len(sample.call.ids) for sample in samples)
        if not (self.objective.kl or self.objective.own_loss or self.objective.entropy_bonus):
            # A call with no advantage has no gradient. If all are so, a group stays to measure the log-probability gap.
            with_gradient = [sample for sample in samples if np.any(sample.advantage)]
            samples = with_gradient or list(next(filter(None, groups), []))
        shards = row_shards(self.model.mesh)
        calls = [sample.call for sample in samples]
        lengths = [len(call.prompt) + len(call.ids) for call in calls]
        rows = pack_evenly(
            [call.prompt for call in calls],
            [call.ids for call in calls],
            self.row_tokens,
            shards,
            advantages=[sample.advantage for sample in samples],
            old_logprobs=[call.logprobs for call in calls],
        )
        batches = micro_batches(rows, shards, self.row_tokens, whole_replies=self.objective.sequence_ratio)
        return MiniBatch(list(batches), tokens, sum(lengths))

    def gradients(
        self, state: TrainState, batch: MiniBatch, sampled: MiniBatch | None = None
    ) -> tuple[Tree, dict[str, float]]:
        """The gradient and statistics of `batch`. If it was reweighed, `sampled` is what it was before."""
        restack(self.model, self.frozen)
        gradients, results = Tree(), []
        for new, *result in self._micro_gradients(state, batch):
            # Waiting keeps the host from running ahead, which would allocate every micro-batch's gradient at once.
            gradients = jax.block_until_ready(update.add(gradients, new) if gradients else new)
            del new
            results.append(result)
        totals, gaps = collections.defaultdict[str, float](float), []
        for rows, (stats, logprobs) in zip((sampled or batch).rows, jax.device_get(results), strict=True):
            gaps.append(np.abs(logprobs - rows.old_logprob)[rows.mask])
            for name, value in stats.items():
                totals[name] += float(value)
        return gradients, {**totals, "logprob_gap": float(np.concatenate(gaps).mean())}

    def step(
        self, state: TrainState, mini_batches: Sequence[Sequence[Sequence[Sample]]], learning_rate: float
    ) -> tuple[TrainState, dict[str, float]]:
        """One optimiser step for each mini-batch, a list of groups, that has a token to train. Consumes `state`."""
        restack(self.model, self.frozen)
        learner = self._for(len(mini_batches))
        results, trained = [], []
        for batch, as_sampled in learner._prepared(state, mini_batches):
            trained.append(batch)
            gradients, stats = learner.gradients(state, batch, as_sampled)
            # Deciding on the host lets the step run in place: a compiled choice keeps both states alive.
            norm = float(update.norm(gradients))
            if np.isfinite(norm):
                state = update.apply(self.model, self.optimizer, state, gradients, np.float32(learning_rate))
                jax.block_until_ready(state)
            del gradients  # or two sets would be alive during the next mini-batch
            results.append({**stats, "grad_norm": norm})
        results = results or [dict.fromkeys(("loss", "grad_norm", "logprob_gap"), np.nan)]  # nothing to train: a skip
        return state, {
            **{name: float(np.mean([result[name] for result in results])) for name in results[0]},
            "logprob_gap": results[0]["logprob_gap"],  # later mini-batches have moved away from the sampler on purpose
            "skipped_updates": sum(not np.isfinite(result["grad_norm"]) for result in results),
            "learning_rate": learning_rate,
            "tokens_trained": sum(batch.tokens for batch in trained),
            "tokens_dense": sum(batch.tokens_dense for batch in trained),
            "tokens_folded": sum(int(rows.length.sum()) for batch in trained for rows in batch.rows),
        }

    def compile_ahead(
        self, state: TrainState, mini_batches: int, longest_call: int = 0, between: Callable[[], None] = lambda: None
    ) -> None:
        """Compiles `step` for calls of any length up to `row_tokens` or `longest_call`. It changes no result.

        `between` is called before each shape, and may raise to stop.
        """
        restack(self.model, self.frozen)
        model, learner = self.model, self._for(mini_batches)
        for rows in blank_batches(row_shards(model.mesh), self.row_tokens, longest_call):
            between()
            update.gradient.lower(model, learner.objective, state, self.frozen, rows, np.float32(1)).compile()
            if learner.importance_cap:
                score_rows.lower(model, self.frozen | state.trained, rows, self.objective.temperature).compile()
        update.add.lower(state.trained, state.trained).compile()

    def _micro_gradients(self, state: TrainState, batch: MiniBatch) -> Iterator[_MicroGradient]:
        """What `update.gradient` gives for each micro-batch, in their order."""
        tokens = np.float32(batch.tokens)
        is_debugging = jax.debug_nans.value or jax.debug_infs.value or jax.config.values["jax_disable_jit"]
        if self.side_by_side == 1 or is_debugging:
            for rows in batch.rows:
                yield update.gradient(self.model, self.objective, state, self.frozen, rows, tokens)
            return

        def run(program: jax.stages.Compiled, rows: kernels.Rows) -> _MicroGradient:
            return jax.block_until_ready(program(state, self.frozen, rows, tokens))

        # Attention's operations are too small to split over cores, but JAX runs different threads' programs at once.
        for first in range(0, len(batch.rows), self.side_by_side):
            running = []
            for rows in batch.rows[first : first + self.side_by_side]:
                # Compiled here, because settings such as `jax.default_matmul_precision` hold only in this thread.
                program = update.gradient.lower(self.model, self.objective, state, self.frozen, rows, tokens).compile()
                running.append(background.start(run, program, rows))
            while running:
                yield running.pop(0).result()

    def _for(self, mini_batches: int) -> "Learner":
        """With one mini-batch the weights have not moved, so the gradient's own pass gives the importance weights."""
        if mini_batches > 1:
            return self
        objective = dataclasses.replace(self.objective, importance_cap=self.importance_cap)
        return dataclasses.replace(self, objective=objective, importance_cap=0.0)

    def _prepared(
        self, state: TrainState, mini_batches: Sequence[Sequence[Sequence[Sample]]]
    ) -> Iterator[tuple[MiniBatch, MiniBatch]]:
        """Each mini-batch that has a token to train, as it is to be trained and as it was sampled."""
        # The next ones are folded while the device works.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            folded = (batch for batch in pool.map(self.fold, mini_batches) if batch.tokens)
            if self.importance_cap:  # all are scored before the first update
                yield from [(self._reweigh(state, batch), batch) for batch in folded]
            else:
                yield from ((batch, batch) for batch in folded)

    def _reweigh(self, state: TrainState, batch: MiniBatch) -> MiniBatch:
        """Measures PPO's ratio from the trainer's own log-probabilities, and weighs tokens by trainer over sampler."""
        reweighed = []
        for rows in batch.rows:
            own = np.asarray(score_rows(self.model, self.frozen | state.trained, rows, self.objective.temperature)[0])
            weight = np.exp(np.minimum(own - rows.old_logprob, np.log(self.importance_cap)), dtype=np.float32)
            reweighed.append(rows._replace(advantage=rows.advantage * weight, old_logprob=own))
        return batch._replace(rows=reweighed)
