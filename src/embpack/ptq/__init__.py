"""Post-training quantization of whole models, activations included."""
