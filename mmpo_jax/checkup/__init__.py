"""`doctor`: is the trainer right on the devices that are here, and how fast?"""

from mmpo_jax.checkup.examining import examine
from mmpo_jax.checkup.findings import Check, Report

__all__ = ["Check", "Report", "examine"]
