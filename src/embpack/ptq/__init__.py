"""Post-training quantization of whole models, activations included."""

from embpack.model.pipeline import report_of
from embpack.nn.recipe_state import recipe_of
from embpack.ptq.api import convert, prepare, recalibrate, set_mode, wrappers_of
from embpack.ptq.observers import MinMax, MovingAverage, Observer, Percentile
from embpack.ptq.specs import RECIPES, Recipe, Spec
from embpack.ptq.wrappers import (
    EmbeddingBagWrapper,
    EmbeddingWrapper,
    LinearWrapper,
    Wrapper,
    register_wrapper,
    wrapper_for,
)

__all__ = [
    "RECIPES",
    "EmbeddingBagWrapper",
    "EmbeddingWrapper",
    "LinearWrapper",
    "MinMax",
    "MovingAverage",
    "Observer",
    "Percentile",
    "Recipe",
    "Spec",
    "Wrapper",
    "convert",
    "prepare",
    "recalibrate",
    "recipe_of",
    "register_wrapper",
    "report_of",
    "set_mode",
    "wrapper_for",
    "wrappers_of",
]
