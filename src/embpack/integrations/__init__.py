"""The only code that knows transformers, sentence-transformers, llama2.c and TorchRec."""
