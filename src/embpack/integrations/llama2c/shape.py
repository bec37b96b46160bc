"""The sizes of a Llama, and the tensors that they imply, under llama2.c's and Meta's names."""

from dataclasses import dataclass, fields
from typing import NamedTuple

from embpack.errors import InputError
from embpack.formats.packed import check_count

MAX_LAYERS = 1024
MAX_SIZE = 2**24

TABLE, HEAD = "tok_embeddings.weight", "output.weight"


class Slot(NamedTuple):
    name: str  # in the checkpoint
    llama_name: str  # in transformers
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Shape:
    dim: int
    hidden_dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    vocab_size: int
    max_seq_len: int
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                most = MAX_LAYERS if field.name == "n_layers" else MAX_SIZE
                check_count(field.name, value, 1, most)
            elif not isinstance(value, float | int) or not 0 < value < float("inf"):
                raise InputError(f"{field.name} must be a positive number, got {value!r}")
        if self.dim % (2 * self.n_heads):
            raise InputError(f"dim {self.dim} does not give {self.n_heads} heads of even width")
        if self.n_heads % self.n_kv_heads:
            raise InputError(f"{self.n_heads} heads cannot share {self.n_kv_heads} key-value heads")

    @property
    def head_dim(self) -> int:
        return self.dim // self.n_heads

    def slots(self) -> list[Slot]:
        """Every tensor in the order of a `.bin` file, which ends with the head if it has one."""
        dim, hidden, kv = self.dim, self.hidden_dim, self.n_kv_heads * self.head_dim
        in_each_layer = [
            ("attention_norm", "input_layernorm", (dim,)),
            ("attention.wq", "self_attn.q_proj", (dim, dim)),
            ("attention.wk", "self_attn.k_proj", (kv, dim)),
            ("attention.wv", "self_attn.v_proj", (kv, dim)),
            ("attention.wo", "self_attn.o_proj", (dim, dim)),
            ("ffn_norm", "post_attention_layernorm", (dim,)),
            ("feed_forward.w1", "mlp.gate_proj", (hidden, dim)),
            ("feed_forward.w2", "mlp.down_proj", (dim, hidden)),
            ("feed_forward.w3", "mlp.up_proj", (hidden, dim)),
        ]
        return [
            Slot(TABLE, "model.embed_tokens.weight", (self.vocab_size, dim)),
            *(
                Slot(f"layers.{layer}.{name}.weight", f"model.layers.{layer}.{llama}.weight", shape)
                for name, llama, shape in in_each_layer
                for layer in range(self.n_layers)
            ),
            Slot("norm.weight", "model.norm.weight", (dim,)),
            Slot(HEAD, "lm_head.weight", (self.vocab_size, dim)),
        ]
