"""Will a config fit on hardware that is not here?"""

from mmpo_jax.planning.planner import Plan, plan

__all__ = ["Plan", "plan"]
