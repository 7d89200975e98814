"""The version. It is not in `kh_jax/__init__.py`, because that file depends on the high-level packages."""

__version__ = "0.1.0"
