"""Answer matching."""

from mmpo_jax.scoring.facts import currency
from mmpo_jax.scoring.qa import last_boxed as last_boxed
from mmpo_jax.scoring.qa import normalise as normalise
from mmpo_jax.scoring.qa import qa_scores

__all__ = ["currency", "qa_scores"]
