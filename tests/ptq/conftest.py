import pytest
import torch
from torch import nn


class Net(nn.Module):
    """A tied language model in miniature."""

    def __init__(self, tied=True):
        super().__init__()
        self.embed = nn.Embedding(96, 64, padding_idx=0)
        self.up = nn.Linear(64, 72)
        self.down = nn.Linear(72, 64)
        self.head = nn.Linear(64, 96, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        hidden = self.embed(ids)
        return self.head(hidden + self.down(self.up(hidden).relu()))


@pytest.fixture
def make_net():
    return Net


@pytest.fixture
def ids():
    return torch.randint(96, (8, 24), generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="session")
def sqnr():
    return lambda ours, exact: 20 * (exact.norm() / (ours - exact).norm()).log10().item()


@pytest.fixture(scope="session")
def make_lm():
    """A random decoder whose norms and biases are not trivial, with a few large channels."""
    import transformers

    def make(kind="llama", **changes):
        sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
        if kind != "gpt2":
            sizes |= {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 96}
        tokens = {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
        fields = sizes | tokens | {"tie_word_embeddings": True, "initializer_range": 0.08} | changes
        config = transformers.AutoConfig.for_model(kind, **fields)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.data.normal_(0, 0.1)
            elif parameter.dim() == 1:
                parameter.data.uniform_(0.5, 1)[::29] *= 6
        return model

    return make
