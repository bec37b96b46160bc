"""Post-training quantization of whole models, activations included."""

from embpack.nn.recipe_state import recipe_of
from embpack.ptq.api import convert, prepare, recalibrate, set_mode, wrappers_of
from embpack.ptq.observers import MinMax, MovingAverage, Observer, Percentile
from embpack.ptq.registry import register_wrapper, wrapper_for
from embpack.ptq.specs import RECIPES, Recipe, Spec
from embpack.ptq.wrappers import EmbeddingBagWrapper, EmbeddingWrapper, LinearWrapper, Wrapper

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
    "set_mode",
    "wrapper_for",
    "wrappers_of",
]
