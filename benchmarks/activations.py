"""What the head's integer activations add to the table's own KL, on the texts of quality.py.

python benchmarks/activations.py
"""

import torch
from quality import MODELS, log_probabilities, mean_kl, report_texts, windows_of
from transformers import AutoModelForCausalLM, AutoTokenizer

import embpack
from embpack.evaluation import twin

SETTINGS = ({"budget": 4.25}, {"bits": 4, "group_size": 32})
TOKENS = 1024  # of each text


def measure(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)
    windows = [
        (ids, log_probabilities(model, ids))
        for text in report_texts().values()
        for ids in windows_of(text, tokenizer, TOKENS)
    ]
    for settings in SETTINGS:
        packed = twin(model)
        embpack.quantize_model(packed, **settings)
        rounded = mean_kl(packed, windows)
        with embpack.kernels.exact_activations():
            exact = mean_kl(packed, windows)
        print(f"{name}, {settings}: KL {exact:.6f} exact, {rounded / exact - 1:+.2%} in integers")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for model_name in MODELS:
        measure(model_name)
