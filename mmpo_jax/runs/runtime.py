"""Process-wide settings that a command makes."""

import os

import jax


def configure_process(compile_cache: str) -> None:
    """Keeps compiled programs for the next start, unless JAX already has a place for them."""
    if compile_cache and not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", os.path.expanduser(compile_cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
