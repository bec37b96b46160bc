"""The bridge to lm-eval. Only `loading` may be imported without it."""
