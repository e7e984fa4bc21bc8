"""Train video diffusion transformers with DSV sparse attention (arXiv 2502.07590)."""

__version__ = "0.1.0"
