"""The built-in methods, each beside the wording of its figures. Importing one registers it."""

from embpack.evaluation.methods import language, layers, outputs, retrieval, tasks

__all__ = ["language", "layers", "outputs", "retrieval", "tasks"]
