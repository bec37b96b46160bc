"""Methods say what is measured. Importing one registers it."""

from embpack.evaluation.methods import layers, perplexity, prompt, similarity, sqnr, tasks

__all__ = ["layers", "perplexity", "prompt", "similarity", "sqnr", "tasks"]
