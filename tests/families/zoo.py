"""Tiny random models of transformers' families, built from their own configs."""

from functools import cache
from typing import NamedTuple

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from embpack.evaluation.heldout import SENTENCES

ROWS, WIDTH, IMAGE_ID = 384, 64, 4

# Each family takes those of these fields that its config has.
FIELDS = {
    ROWS: "vocab_size decoder_vocab_size vocab_size_per_layer_input",
    WIDTH: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size "
    "intermediate_size d_ff ffn_dim n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp projection_dim "
    "shared_intermediate_size attention_hidden_size projection_size ffn_hidden_size",
    1: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers "
    "decoder_layers num_key_value_heads n_group topk_group pad_token_id n_groups",
    2: "num_attention_heads n_head n_heads num_heads encoder_attention_heads eos_token_id "
    "decoder_attention_heads num_experts_per_tok encoder_num_attention_heads "
    "decoder_num_attention_heads",
    4: "num_experts num_local_experts n_routed_experts",
    8: "patch_size",
    16: "image_size rotary_dim",
    32: "head_dim d_kv kv_lora_rank q_lora_rank hidden_size_per_layer_input",
    160: "max_position_embeddings n_positions max_target_positions max_seq_len",
    0: "bos_token_id decoder_start_token_id first_k_dense_replace",
    0.1: "initializer_range init_std",
}
SHRUNK = {name: value for value, names in FIELDS.items() for name in names.split()}


class Family(NamedTuple):
    model_type: str
    auto: str  # what follows AutoModel in the name of the class that builds it
    settings: dict = {}  # noqa: RUF012
    label: str = ""

    @property
    def name(self):
        return self.model_type + (f" ({self.label})" if self.label else "")


def _each(auto, names, **special):
    return [Family(name, auto) for name in names.split()] + [
        Family(name, auto, settings) for name, settings in special.items()
    ]


_TWO = {"num_hidden_layers": 2}
_MIXED = _TWO | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
_GEMMA3 = _MIXED | {"query_pre_attn_scalar": 32}
_LATENT = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16, "head_dim": 16}
_LATENT |= {"num_key_value_heads": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
_LINEAR_FIRST = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_LINEAR_FIRST |= {
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_SEEN = {"image_token_index": IMAGE_ID}
_QWEN_VISION = {"depth": 1, "embed_dim": 32, "out_hidden_size": WIDTH, "patch_size": 4}
_QWEN_VL = {"text_config": {"rope_parameters": _ROPE}, "vision_config": _QWEN_VISION}
_QWEN_VL |= {"image_token_id": IMAGE_ID, "video_token_id": 5}
_MAMBA = _TWO | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
_MAMBA |= {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 32, "mamba_chunk_size": 16}
_NO_ZERO_ROW = {"pad_token_id": None}  # Gemma 3n takes its root, whose gradient is infinite
_DELTA = _TWO | _LINEAR_FIRST
_DELTA["rope_parameters"] = _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
_GEMMA3N = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 256}
# llama.cpp takes a sample's deviation for its sparsity, which shows in a narrow layer.
_GEMMA3N |= {"activation_sparsity_pattern": [0.95] * 2, "intermediate_size": 1024}
_STARTED = {"decoder_start_token_id": 1}
_TAGS = {"id2label": dict(enumerate(["O", "B-PER", "I-PER"]))}

FAMILIES = {
    family.name: family
    for family in [
        *_each(
            "ForCausalLM",
            "llama mistral qwen2 qwen3 smollm3 phi phi3 gemma opt bloom falcon "
            "gpt_bigcode starcoder2 stablelm olmo olmo2 granite cohere glm4 mixtral qwen2_moe "
            "olmoe granitemoe mamba",
            gpt2={"n_inner": None},  # four times the width, as mlx-lm assumes
            gptj={"n_inner": None},
            gpt_neox={"intermediate_size": 4 * WIDTH},
            qwen3_moe={"head_dim": 32, "norm_topk_prob": True},
            qwen3_5_moe_text=_TWO | _LINEAR_FIRST | {"initializer_range": 0.02},
            gemma2=_MIXED,
            gemma3_text=_GEMMA3,
            gemma3n_text=_MIXED | _GEMMA3N | _NO_ZERO_ROW,
            gemma4_text=_MIXED | {"global_head_dim": 64},
            gpt_oss=_MIXED,
            llama4_text={},
            deepseek_v3=_LATENT,
            lfm2=_TWO | {"layer_types": ["conv", "full_attention"]},
            granitemoehybrid=_MAMBA | {"num_local_experts": 0, "num_experts_per_tok": 0},
        ),
        *_each("ForMaskedLM", "bert roberta albert distilbert mpnet", modernbert=_TWO),
        *_each("", "xlm-roberta electra nomic_bert"),
        Family("bert", "ForSequenceClassification", {"num_labels": 1}, "reranker"),
        Family("deberta-v2", "ForSequenceClassification", {"num_labels": 3}),
        Family("qwen3", "ForSequenceClassification", {"num_labels": 3}, "classifier"),
        Family("bart", "ForSequenceClassification", {"num_labels": 3}, "classifier"),
        Family("camembert", "ForTokenClassification", _TAGS),
        Family("deberta", "ForTokenClassification", _TAGS),
        Family("roformer", "ForQuestionAnswering"),
        Family("ernie", "ForQuestionAnswering"),
        *_each("ForSeq2SeqLM", "mt5 bart mbart marian pegasus m2m_100", t5=_STARTED),
        Family(
            "whisper",
            "ForSpeechSeq2Seq",
            {"max_source_positions": 20, "num_mel_bins": 8, "begin_suppress_tokens": None},
        ),
        Family(
            "moonshine",
            "ForSpeechSeq2Seq",
            {"encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 1},
        ),
        *_each(
            "ForImageTextToText",
            "",
            llava=_SEEN | {"vision_feature_layer": -1},
            paligemma=_SEEN,
            gemma3=_SEEN | {"text_config": _GEMMA3, "mm_tokens_per_image": 4},
            idefics3={"image_token_id": IMAGE_ID},
            qwen2_vl=_QWEN_VL,
            qwen2_5_vl=_QWEN_VL,
            qwen3_5=_QWEN_VL | {"text_config": _DELTA},
        ),
        *_each("", "clip siglip"),
    ]
}
SENTENCE_MODELS = ("sentence", "static", "sparse", "cross-encoder", "embeddinggemma")
NAMES = [*FAMILIES, *SENTENCE_MODELS]


@cache
def _trained():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    special = ["<s>", "<pad>", "</s>", "<mask>", "<image>", "<video>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": special, "initial_alphabet": alphabet, "show_progress": False}
    core.train_from_iterator(SENTENCES, trainers.BpeTrainer(vocab_size=ROWS, **options))
    return core.to_str()


def tokenizer(*, framed=True):
    """`framed` puts a start and an end token around each text, as an encoder's does."""
    core = Tokenizer.from_str(_trained())
    if framed:
        core.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 0), ("</s>", 2)]
        )
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **names)


def _shrunk(default, settings):
    fields = {name: SHRUNK[name] for name in default.to_dict() if name in SHRUNK}
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            fields[name] = _shrunk(part, settings.get(name, {}))
    return type(default)(
        **fields | {k: v for k, v in settings.items() if k not in default.sub_configs}
    )


def transformers_model(name, **settings):
    family = FAMILIES[name]
    config = _shrunk(hf.AutoConfig.for_model(family.model_type), family.settings | settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(hf, f"AutoModel{family.auto}").from_config(config)
        for path, parameter in model.named_parameters():
            if parameter.dim() > 1 and not parameter.any():  # Gemma 3's projection
                torch.nn.init.normal_(parameter, std=0.1)
            if name in ("gemma3n_text", "gemma4_text") and "q_norm" in path:  # attention's scale
                torch.nn.init.constant_(parameter, len(parameter) ** -0.5)
            if path.endswith("A_log") and parameter.dim() == 1:  # so that its state lasts
                parameter.data -= 5
    return model.eval()


def _sentence_model(name, folder):
    import sentence_transformers as st

    parts = st.sentence_transformer.modules
    if name == "static":
        static = parts.StaticEmbedding(tokenizer(), embedding_dim=WIDTH)
        return st.SentenceTransformer(modules=[static, parts.Normalize()], device="cpu")
    if name == "embeddinggemma":
        model = transformers_model("gemma3_text", use_bidirectional_attention=True)
        model.base_model.save_pretrained(folder)
        tokenizer().save_pretrained(folder)
        plain = {"bias": False, "activation_function": torch.nn.Identity()}
        dense = parts.Dense(WIDTH, 96, **plain), parts.Dense(96, WIDTH, **plain)
        steps = parts.Transformer(str(folder)), parts.Pooling(WIDTH), *dense, parts.Normalize()
        return st.SentenceTransformer(modules=steps, device="cpu")
    inner = {"sentence": "xlm-roberta", "sparse": "bert", "cross-encoder": "bert (reranker)"}
    save(inner[name], folder)
    if name == "sparse":
        return st.SparseEncoder(str(folder), device="cpu", max_active_dims=100)
    if name == "cross-encoder":
        return st.CrossEncoder(str(folder), device="cpu")
    pooling = parts.Pooling(WIDTH, ("max", "mean"), include_prompt=False)
    return st.SentenceTransformer(
        modules=[parts.Transformer(str(folder), max_seq_length=100), pooling],
        device="cpu",
        prompts={"query": "ask: "},
        default_prompt_name="query",
        truncate_dim=80,
    )


def save(name, folder):
    """The float model, as a user would find it."""
    if name in SENTENCE_MODELS:
        model = _sentence_model(name, folder.with_name(f"{folder.name}-inner"))
        model.save(str(folder), create_model_card=False)
        return folder
    model = transformers_model(name)
    model.save_pretrained(folder)
    tokenizer(framed=model.config.is_encoder_decoder or not model.can_generate()).save_pretrained(
        folder
    )
    return folder
