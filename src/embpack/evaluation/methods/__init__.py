"""Methods say what is measured. Importing one registers it."""

from embpack.evaluation.methods import perplexity, prompt, similarity, sqnr, tasks

__all__ = ["perplexity", "prompt", "similarity", "sqnr", "tasks"]
