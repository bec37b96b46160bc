import itertools
import json
import os
import shutil

import pytest
import torch
import transformers as hf
from huggingface_hub import constants
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

import embpack
from embpack.sources import hub
from embpack.sources.opening import open_model, source_of

BODY = {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
BODY |= {"num_attention_heads": 2}
IDS = torch.tensor([[1, 5, 9]])


def tokenizer(*words):
    vocabulary = {word: index for index, word in enumerate(("?", *words))}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="?")


def bert(folder, *words, **config):
    hf.BertModel(hf.BertConfig(**BODY, **config)).save_pretrained(folder)
    tokenizer(*words).save_pretrained(folder)
    return str(folder)


def quantized(model):
    embpack.quantize_model(model, bits=8, method="minmax")
    return model


def states_during(save, folder, monkeypatch):
    """A copy of the folder before each rename, which is what a kill there would leave."""
    copies, rename = [], os.replace

    def copying(source, destination):
        copies.append(shutil.copytree(folder, folder.with_name(f"state{len(copies)}")))
        rename(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying)
        save()
    return copies


def outcome(load, folder, known):
    """Which model loads, whole; or None if the folder is refused for the right reason."""
    try:
        return [torch.equal(result := load(str(folder)), known[0]), torch.equal(result, known[1])]
    except (ValueError, ImportError) as error:
        message = str(error)
    assert "was interrupted" in message
    return None


def test_stock_loaders_never_load_a_mix_and_ours_completes_the_save(tmp_path, monkeypatch):
    st = pytest.importorskip("sentence_transformers")
    parts = st.sentence_transformer.modules
    old, new = (
        quantized(st.SentenceTransformer(modules=[parts.Transformer(source), pooling]).eval())
        for source, pooling in [
            (bert(tmp_path / "a", "x", "y"), parts.Pooling(32, "cls")),
            (bert(tmp_path / "b", "y", "x", hidden_act="relu"), parts.Pooling(32, "max")),
        ]
    )
    folder = tmp_path / "model"
    embpack.save(old, folder)
    states = states_during(lambda: embpack.save(new, folder, force=True), folder, monkeypatch)

    def encode(model):
        return model.encode("x", convert_to_tensor=True)

    texts = [encode(model) for model in (old, new)]
    vectors = [model[0].auto_model(IDS)[0] for model in (old, new)]
    loaders = [
        (lambda path: encode(st.SentenceTransformer(path)), texts),
        (lambda path: hf.AutoModel.from_pretrained(path)(IDS)[0], vectors),
        (lambda path: hf.BertModel.from_pretrained(path)(IDS)[0], vectors),
    ]
    stock = [outcome(load, state, known) for state in states for load, known in loaders]
    assert [False, False] not in stock
    assert None in stock
    ours = [outcome(lambda path: encode(embpack.load(path)), state, texts) for state in states]
    assert [kind for kind, _ in itertools.groupby(ours)] == [[True, False], [False, True]]


def test_a_save_during_a_load_is_noticed(tmp_path):
    model, folder = quantized(hub.load_model(bert(tmp_path / "float"))), bert(tmp_path / "out")
    with pytest.raises(ValueError, match="saved anew"), hub.reading_weights_of(folder):
        embpack.save(model, folder, force=True)


def test_a_vision_model_keeps_its_processor_and_templates(tmp_path):
    vision = hf.CLIPVisionConfig(**BODY, image_size=8, patch_size=4)
    config = hf.LlavaConfig(
        vision_config=vision, text_config=hf.LlamaConfig(**BODY), image_token_index=1
    )
    model = hf.LlavaForConditionalGeneration(config)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "float")
    templates = {"default": "{{ 1 }}", "tools": "{{ 2 }}"}
    images = hf.CLIPImageProcessorPil(crop_size=8, size=8)
    hf.LlavaProcessor(images, tokenizer("<image>"), 4, chat_template=templates).save_pretrained(
        tmp_path / "float"
    )
    embpack.save(quantized(hub.load_model(str(tmp_path / "float"))), tmp_path / "out")
    processor = hf.AutoProcessor.from_pretrained(tmp_path / "out")
    assert (processor.patch_size, processor.chat_template) == (4, templates)
    assert processor.image_processor.crop_size["height"] == 8
    assert embpack.load(tmp_path / "out").generation_config.max_new_tokens == 7

    embpack.save(quantized(hub.load_model(bert(tmp_path / "text"))), tmp_path / "out", force=True)
    assert not [*(tmp_path / "out").glob("*processor*"), *(tmp_path / "out").glob("*chat*")]


@pytest.fixture
def commits(tmp_path, monkeypatch):
    """A hub cache with two revisions of one model."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    home, commits = tmp_path / "models--some--model", {"main": "a" * 40, "v1": "b" * 40}
    (home / "refs").mkdir(parents=True)
    for name, commit in commits.items():
        (home / "refs" / name).write_text(commit)
        bert(home / "snapshots" / commit, name)
        (home / "snapshots" / commit / "preprocessor_config.json").write_text(f'"{name}"')
    return {name: home / "snapshots" / commit for name, commit in commits.items()}


@pytest.mark.parametrize("load", [hub.load_model, hf.AutoModel.from_pretrained])
@pytest.mark.parametrize("revision", ["main", "v1"])
def test_the_files_and_the_reference_are_the_loaded_revisions(commits, load, revision, tmp_path):
    embpack.save(quantized(load("some/model", revision=revision)), out := tmp_path / "out")
    assert revision in hf.AutoTokenizer.from_pretrained(out).get_vocab()
    assert json.loads((out / "preprocessor_config.json").read_text()) == revision
    assert embpack.load(out).config.quantization_config.source_revision == commits[revision].name


def test_revisions_that_cannot_be_told_apart_are_reported(commits):
    shutil.copy(commits["main"] / "model.safetensors", commits["v1"])
    model = hf.AutoModel.from_pretrained("some/model", revision="v1")
    with pytest.warns(UserWarning, match="2 cached revisions.*hub_revision"):
        quantized(model)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_folder_names_no_path_and_still_finds_its_source(tmp_path, monkeypatch, is_old):
    source, saved, again = bert(tmp_path / "float", "a"), tmp_path / "saved", tmp_path / "again"
    embpack.quantize_model(model := embpack.load(source), bits=8, method="minmax")
    embpack.save(model, saved)
    if is_old:
        config = json.loads((saved / "config.json").read_text())
        config["quantization_config"]["source"] = source
        (saved / "config.json").write_text(json.dumps(config))
    embpack.load(saved).save_pretrained(again)
    for file in [*again.iterdir(), *([] if is_old else saved.iterdir())]:
        assert bytes(tmp_path) not in file.read_bytes(), file
    assert source_of(embpack.load(saved)) == source_of(embpack.load(again)) == source
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "another user's")
    with pytest.raises(FileNotFoundError, match=r"local:\w+/float.*reference="):
        embpack.evaluate(again, tokenizer=source)


def test_gpt_oss_opens_as_it_is_published(tmp_path, monkeypatch):
    """Its experts are 4-bit floats, two to a byte, with a power of two for each 32."""
    sizes = BODY | {"intermediate_size": 32, "num_key_value_heads": 1, "num_local_experts": 4}
    model = hf.GptOssForCausalLM(hf.GptOssConfig(**sizes)).bfloat16()
    state = model.state_dict()
    for name in [name for name in state if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, _, rows = state.pop(name).shape
        state[f"{name}_blocks"] = torch.full((experts, rows, 1, 16), 0xD3, dtype=torch.uint8)
        state[f"{name}_scales"] = torch.full((experts, rows, 1), 125, dtype=torch.uint8)
    model.config.update({"quantization_config": {"quant_method": "mxfp4"}, "dtype": "bfloat16"})
    model.config.architectures = ["GptOssForCausalLM"]
    model.config.save_pretrained(tmp_path)
    save_file(state, tmp_path / "model.safetensors")
    (stored := open_model(tmp_path)).refuse_other_method()
    decoded = stored.model.model.layers[0].mlp.experts.down_proj
    assert decoded[0, :, 0].tolist() == [1.5 / 4, -3 / 4] * 16
    assert source_of(quantized(stored.model)) == str(tmp_path)
    monkeypatch.setattr("embpack.sources.hub.host_memory", lambda: 1000)
    with pytest.raises(ValueError, match=r"decoded to floats first, which needs \d+\.\d kB"):
        hub.load_model(str(tmp_path))
