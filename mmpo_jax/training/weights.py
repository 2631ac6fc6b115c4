"""The weights between the trainer and the sampler, and what makes up for the difference between those two."""

import jax

from mmpo_jax.backends.engine.weights import unstack
from mmpo_jax.config import Config
from mmpo_jax.experiment.models import Model
from mmpo_jax.models import Decoder, init_lora, merge_lora
from mmpo_jax.models.lora import freeze
from mmpo_jax.models.sharding import weight_shardings
from mmpo_jax.models.weights import Tree
from mmpo_jax.training.learner import Learner
from mmpo_jax.training.update import TrainState

_AUTOMATIC_CAP = 2.0


def starting_weights(opened: Model, model: Decoder) -> tuple[Tree, Tree]:
    """The frozen and the trained weights, on the mesh of `model`."""
    config = opened.config
    if not config.model.lora_rank:
        return {}, merge_lora(opened.source.weights(model, "float32"))
    frozen = freeze(opened.source.weights(model, model.dtype), model.dtype)
    adapters = init_lora(jax.random.key(config.seed), model.architecture, config.model.lora_rank, model.mesh)
    return frozen, {"lora": adapters}


def engine_variables(model: Decoder, learner: Learner, state: TrainState) -> Tree:
    """The learner's present weights, for an engine of `model`."""
    variables = learner.frozen | state.trained
    if learner.model.mesh != model.mesh:
        return jax.device_put(variables, weight_shardings(model.architecture, model.mesh, variables))
    if learner.frozen:
        return unstack(model, variables)  # the learner stacks them again
    return variables


def has_exact_products(model: Decoder) -> bool:
    """Whether products are in true float32. If not, the sampler and the trainer round differently enough to matter."""
    return model.dtype == "float32" and (model.platform == "cpu" or model.precision == "highest")


def importance_cap(config: Config, model: Decoder) -> float:
    """The most that a token's importance weight may be, or 0 for no such weights."""
    algorithm = config.algorithm
    if algorithm.importance_cap or has_exact_products(model) or not algorithm.auto_importance:
        return algorithm.importance_cap
    return _AUTOMATIC_CAP
