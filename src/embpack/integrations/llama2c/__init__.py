"""Opens llama2.c and Meta-style checkpoints as a transformers Llama, and their tokenizers."""

from embpack.integrations.llama2c.checkpoint import is_checkpoint, load_checkpoint
from embpack.integrations.llama2c.tokenizer import load_tokenizer

__all__ = ["is_checkpoint", "load_checkpoint", "load_tokenizer"]
