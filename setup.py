"""Ships the top-level `configs/` inside the package. All other metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["mmpo_jax*"]), "mmpo_jax.configs"],
    package_dir={"mmpo_jax": "mmpo_jax", "mmpo_jax.configs": "configs"},
    package_data={"mmpo_jax": ["py.typed", "reporting/*.jinja"]},
)
