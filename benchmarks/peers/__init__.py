"""Scripts that run in the peers' own environments, without mmpo_jax."""
