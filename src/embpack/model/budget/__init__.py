"""One budget of bytes for a whole model: what each weight's error costs, and who gets the bits."""
