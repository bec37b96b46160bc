import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch import nn
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
)

import embpack
from embpack.exporters import export
from embpack.nn import QuantizedEmbedding
from embpack.nn.swap import swap_tables

gguf = pytest.importorskip("gguf")

ROWS, WIDTH = 300, 64
TABLES = ["model.embed_tokens", "lm_head"]


def byte_level_tokenizer(*first_steps):
    backend = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*first_steps, byte_level])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=270, special_tokens=["<e>"], initial_alphabet=alphabet)
    backend.train_from_iterator(["small tables stay small in the runtime"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<e>")


@pytest.fixture(scope="module")
def tokenizer():
    return byte_level_tokenizer(pre_tokenizers.Digits(individual_digits=True))


def llama(**changes):
    sizes = {"vocab_size": ROWS, "hidden_size": WIDTH, "intermediate_size": 96}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, num_hidden_layers=2, **changes)).eval()


def pack(model, names, **settings):
    table = embpack.quantize(model.get_submodule(names[0]).weight, **settings)
    swap_tables(model, dict.fromkeys(names, table))
    return table


def tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def values(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def metadata(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


@pytest.mark.parametrize("bits", [4, 8])
def test_a_tied_table_is_stored_once_with_its_exact_values(tmp_path, tokenizer, bits):
    model = llama(tie_word_embeddings=True).bfloat16()
    table = pack(model, TABLES, bits=bits, target="gguf")
    path = export(model, None, tmp_path / "m.gguf", target="gguf", tokenizer=tokenizer)
    stored = tensors(path)
    assert "output.weight" not in stored
    assert stored["token_embd.weight"].tensor_type.name == f"Q{bits}_0"
    assert stored["token_embd.weight"].n_bytes == table.nbytes
    assert torch.equal(values(stored["token_embd.weight"]), table.dequantize(torch.float32))
    body = model.model.layers[1].mlp.up_proj.weight
    assert stored["blk.1.ffn_up.weight"].n_bytes == body.nbytes
    assert torch.equal(values(stored["blk.1.ffn_up.weight"]), body.float())


def test_transformers_reads_the_same_model_back(tmp_path, tokenizer):
    pytest.importorskip("accelerate")
    model = llama()
    for name in (*TABLES, "model.layers.0.self_attn.q_proj", "model.layers.1.self_attn.k_proj"):
        pack(model, [name])
    export(model, None, tmp_path / "m.gguf", target="gguf", tokenizer=tokenizer)
    loaded = LlamaForCausalLM.from_pretrained(tmp_path, gguf_file="m.gguf", dtype=torch.float32)
    ids = torch.randint(ROWS, (1, 20))
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits, atol=5e-3, rtol=0)


def test_the_tokenizer_and_scaled_rotation_are_recorded(tmp_path, tokenizer):
    model = llama(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0})
    pack(model, TABLES)
    path = export(model, None, tmp_path / "m.gguf", target="gguf", tokenizer=tokenizer)
    found = {name.removeprefix("tokenizer.ggml."): value for name, value in metadata(path).items()}
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    assert (found["model"], found["pre"], found["add_bos_token"]) == ("gpt2", "smollm", False)
    assert found["tokens"][:270] == tokenizer.convert_ids_to_tokens(list(range(270)))
    assert found["token_type"] == [3, *[1] * 269, *[5] * 30]
    assert [merge.split(" ") for merge in found["merges"]] == merges
    assert (found["eos_token_id"], found["llama.rope.freq_base"]) == (0, 500.0)
    torch.testing.assert_close(values(tensors(path)["rope_freqs.weight"]), torch.full((8,), 4.0))


def test_sentencepiece_scores_follow_the_merges(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "<0x0A>", "▁", "a", "b", "ab", "▁a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = LlamaTokenizer(vocabulary, [("▁", "a"), ("a", "b")], add_bos_token=True)
    model = llama()
    pack(model, TABLES)
    found = metadata(export(model, None, tmp_path / "m.gguf", target="gguf", tokenizer=tokenizer))
    assert found["tokenizer.ggml.model"] == "llama"
    assert found["tokenizer.ggml.token_type"][:5] == [2, 3, 3, 6, 1]
    assert found["tokenizer.ggml.scores"][7:9] == [-1, 0]
    assert found["tokenizer.ggml.add_bos_token"] is found["tokenizer.ggml.add_space_prefix"] is True


def other_file(path, *names, rows=ROWS):
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_custom_alignment(64)
    writer.add_token_list(["a", "é"])
    writer.add_tensor("first", np.arange(5, dtype=np.float32))
    for name in names:
        writer.add_tensor(name, np.ones((rows, WIDTH), np.float16))
    kind = gguf.GGMLQuantizationType.Q5_1
    writer.add_tensor("last", gguf.quantize(np.eye(3, 32, dtype=np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gpt2():
    sizes = {"vocab_size": ROWS, "n_embd": WIDTH, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, n_layer=1, n_head=2))
    return model, pack(model, ["transformer.wte", "lm_head"])


@pytest.mark.parametrize("names", [["token_embd.weight"], ["token_embd.weight", "output.weight"]])
def test_into_replaces_only_the_table(tmp_path, names):
    source, (model, table) = other_file(tmp_path / "old.gguf", *names), gpt2()
    before = source.read_bytes()
    path = export(model, None, tmp_path / "new.gguf", target="gguf", into=source)
    old, new = tensors(source), tensors(path)
    assert (list(new), metadata(path), source.read_bytes()) == (list(old), metadata(source), before)
    for name in names:
        assert torch.equal(values(new[name]), table.dequantize())
    for name in ("first", "last"):
        assert new[name].tensor_type == old[name].tensor_type
        assert np.array_equal(new[name].data, old[name].data)
        assert new[name].data_offset % 64 == 0


def test_into_takes_a_bare_table_and_may_be_the_output(tmp_path):
    path = other_file(tmp_path / "m.gguf", "token_embd.weight")
    table = embpack.quantize(torch.randn(ROWS, WIDTH), bits=8, target="gguf")
    export(QuantizedEmbedding(table), None, path, target="gguf", into=path)
    assert torch.equal(values(tensors(path)["token_embd.weight"]), table.dequantize())


def test_refusals_name_the_cause_and_leave_nothing(tmp_path, tokenizer):
    whole = other_file(tmp_path / "whole.gguf", "token_embd.weight")
    (tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[:-200])
    (tmp_path / "text.gguf").write_text("version 1\n")
    smaller = other_file(tmp_path / "smaller.gguf", "token_embd.weight", rows=9)
    other, good, per_row = gpt2()[0], llama(), llama()
    pack(good, TABLES)
    pack(per_row, TABLES, group_size="row")
    for model, options, message in [
        (per_row, {"tokenizer": tokenizer}, 'bits=4, group_size=32, target="gguf"'),
        (good, {}, "pass tokenizer="),
        (good, {"tokenizer": byte_level_tokenizer(pre_tokenizers.Whitespace())}, "splits text"),
        (other, {"tokenizer": tokenizer}, "GPT2LMHeadModel.*into="),
        (other, {"into": tmp_path / "cut.gguf"}, "cut.gguf is not a whole GGUF file"),
        (other, {"into": tmp_path / "text.gguf"}, "text.gguf is not a whole GGUF file"),
        (other, {"into": smaller}, r"\[9, 64\] in .*smaller.gguf, but this model's is \[300, 64\]"),
        (other, {"into": other_file(tmp_path / "none.gguf")}, "no tensor token_embd.weight"),
        (nn.Embedding(ROWS, WIDTH), {"into": whole}, "not quantized"),
    ]:
        with pytest.raises(ValueError, match=message):
            export(model, None, tmp_path / "out" / "m.gguf", target="gguf", **options)
    assert not list(tmp_path.glob("out/*"))
