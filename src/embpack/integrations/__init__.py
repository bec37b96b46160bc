"""The only code that knows transformers, sentence-transformers, llama2.c and TorchRec."""

from embpack.integrations import torchrec as torchrec  # registers its finisher
