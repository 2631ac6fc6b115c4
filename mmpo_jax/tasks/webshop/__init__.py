"""WebShop (Yao et al. 2022) as a text environment."""

from mmpo_jax.tasks.webshop.task import WebShop

__all__ = ["WebShop"]
