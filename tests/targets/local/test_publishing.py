"""What goes with an export: its source's credits, a card, and a Modelfile that Ollama reads."""

import copy
import json
import os
import shlex
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from tokenizers import processors

import embpack
from embpack.cli import main
from embpack.targets import overhead, run_export
from embpack.targets.gguf import runtime

gguf = pytest.importorskip("gguf")

CARD = "---\nlicense: other\nlicense_name: mine\nlicense_link: LICENSE\nlanguage: [en, no]\n---\n"
_EACH, _ASKS = "{% for m in messages %}", "{% if add_generation_prompt %}"
_SYSTEM = "{% set own = messages[0].role == 'system' %}{% set s = messages[0].content %}"
_REST = "{% for m in messages[own|int:] %}"
_CHATML = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
# Each has the shape of that family's template.
TEMPLATES = {
    "chatml": "{% if messages[0].role != 'system' %}<|im_start|>system\n"
    'You are "Tiny".\u00a0{{ "{{" }}\\<|im_end|>\n{% endif %}'
    f"{_EACH}{_CHATML}{_ASKS}<|im_start|>assistant\n{{% endif %}}",
    "llama3": _SYSTEM + "{{ bos_token }}<|h|>system<|/h|>\n\n"
    "Today Date: {{ strftime_now('%d %b %Y') }}\n\n{{ s|trim if own }}<|eot|>"
    + _REST
    + "<|h|>{{ m.role }}<|/h|>\n\n{{ m.content|trim }}<|eot|>{% endfor %}<|h|>assistant<|/h|>\n\n",
    "gemma": _SYSTEM
    + "{{ bos_token }}"
    + _REST
    + "{{ raise_exception('take turns') if (m.role == 'user') != loop.index % 2 }}"
    "<start>{{ m.role|replace('assistant', 'model') }}\n{{ s + '\n\n' if own and loop.first }}"
    "{{ m.content|trim }}<end>\n{% endfor %}<start>model\n",
    "phi": _EACH + "<|{{ m.role }}|>\n{{ m.content.rstrip() }}<|end|>\n{% endfor %}<|assistant|>\n",
    "mistral": _SYSTEM
    + "{{ bos_token }}"
    + _REST
    + "{% if m.role == 'user' %}[INST] {{ s + '\n\n' if own and loop.last }}{{ m.content }}[/INST]"
    "{% else %} {{ m.content.lstrip() }}{{ eos_token }}{% endif %}{% endfor %}",
    "qwen3": f"{_EACH}{_CHATML}<|im_start|>assistant\n"
    "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}",
}
_TURNS = [" Héllo\n", "Hi ", "2 + 2?", "\n4", "the dog 猫\n"]
_ROLES = ["user", "assistant"] * 3
CHATS = [
    [*system, *({"role": r, "content": c} for r, c in zip(_ROLES, _TURNS[:count], strict=False))]
    for system in ([], [{"role": "system", "content": "Be brief.\n"}])
    for count in (1, 3, 5)
]


def chatting(tokenizers, template):
    tokenizer = copy.deepcopy(tokenizers["bytes"])
    tokenizer.chat_template, tokenizer.bos_token = template, "<b>"
    if "bos_token" in template:
        starts = processors.TemplateProcessing("<b> $A", special_tokens=[("<b>", 1)])
        tokenizer.backend_tokenizer.post_processor = starts
    return tokenizer


def fields(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


@pytest.fixture
def source(tmp_path, tiny, tokenizers):
    model, folder = tiny("llama", num_hidden_layers=1), tmp_path / "my models" / "tiny-chat"
    model.generation_config.update(do_sample=True, temperature=0.5, eos_token_id=[2, 3])
    model.save_pretrained(folder)
    chatting(tokenizers, TEMPLATES["chatml"]).save_pretrained(folder)
    (folder / "README.md").write_text(CARD)
    (folder / "LICENSE").write_text("Share it.")
    return folder


@pytest.mark.parametrize(("target", "name"), [("gguf", "m.gguf"), ("mlx", "m")])
def test_one_command_ships_an_export_that_can_be_published(
    tmp_path, source, llama_cpp, capsys, target, name
):
    pytest.importorskip("mlx_lm" if target == "mlx" else "gguf")
    path, flags = tmp_path / "out" / name, ["--target", target, "--bits", "8"]
    assert main(["quantize", str(source), "--export", str(path), *flags]) == 0
    assert " KL " in capsys.readouterr().out
    assert main(["eval", str(path), "--reference", str(source), "--min-sqnr", "25"]) == 0

    (file,) = path.parent.rglob("README.md")
    card, command = ModelCard.load(file), f"embpack quantize tiny-chat --export {name}"
    assert (card.data.license_name, card.data.language) == ("mine", ["en", "no"])
    assert file.with_name(card.data.license_link).read_text() == "Share it."
    assert "- KL" in card.text
    assert f"{command} {shlex.join(flags)}\n" in card.text
    for each in filter(Path.is_file, path.parent.rglob("*")):
        assert b"my models" not in each.read_bytes(), each
        assert bytes(tmp_path) not in each.read_bytes(), each

    capsys.readouterr()
    assert main(["inspect", str(path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["source"], found["license"]) == (str(source), "mine")
    assert len(found["tables"]) == 9
    assert all(8 < table["bits_per_weight"] <= 9 for table in found["tables"])


def test_a_gguf_file_says_what_it_is_and_keeps_its_size(tmp_path, source, tiny):
    (source / "README.md").write_text(CARD.replace("no]", f"no{', xx-long' * 300}]"))
    model, path = embpack.load(source), tmp_path / "m.gguf"
    tiny.pack(model, "lm_head", "model.embed_tokens", bits=4, target="gguf")
    rest = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    embpack.export(tiny.pack(model, *rest, bits=8, target="gguf"), None, path, check=False)
    found = fields(path)
    assert found["general.name"].startswith("tiny-chat (mixed types, 6.0")
    assert "general.file_type" not in found
    assert "% Q8_0" in found["general.description"]
    assert (found["general.license"], found["general.base_model.0.name"]) == ("other", "tiny-chat")
    assert found["general.languages"][:2] == ["en", "no"]
    assert (found["general.sampling.temp"], found["general.sampling.top_k"]) == (0.5, 50)
    tensors = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)
    assert path.stat().st_size <= tensors + overhead(model, "gguf")
    card = (tmp_path / "m.gguf.embpack/README.md").read_text()
    assert "embpack.export(..., None, 'm.gguf', check=False)" in card


def test_the_files_beside_an_export_obey_the_rule_for_paths(tmp_path, tiny, tokenizers):
    model, path = tiny.pack(tiny("llama", num_hidden_layers=1), target="gguf"), tmp_path / "m.gguf"
    modelfile, mine = (tmp_path / "m.gguf.embpack" / name for name in ("Modelfile", "notes.txt"))

    def export(template, **options):
        options |= {"target": "gguf", "tokenizer": chatting(tokenizers, template), "check": False}
        return run_export(model, None, path, **options)

    assert "ollama create" in export(TEMPLATES["phi"]).notes[0]
    assert 'PARAMETER stop "<e>"' in modelfile.read_text()
    path.unlink()
    for file in (modelfile, mine):
        file.write_text("edited")
    with pytest.raises(FileExistsError, match="force"):
        export(TEMPLATES["phi"])
    assert modelfile.read_text() == "edited"
    numbered = _EACH + "[{{ loop.index }}] {{ m.content }}{% endfor %}"
    assert "changes from one turn to the next" in export(numbered, force=True).notes[0]
    assert (modelfile.exists(), mine.read_text()) == (False, "edited")


@pytest.mark.parametrize(
    ("program", "library"),
    [
        ("bin/llama", "lib64/libllama.so.1"),
        ("bin/llama-server", "lib/llama/libllama.so.0"),
        ("build/llama-cli", "build/libllama.0.dylib"),
        (None, "named/libllama.so"),
    ],
)
def test_llama_cpp_is_found_in_each_layout(tmp_path, monkeypatch, program, library):
    for name in filter(None, (program, library)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str((tmp_path / (program or "none")).parent))
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path / "named"))
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    assert runtime.find_library() == tmp_path / library


class Ollama:
    """A server of the tests' own, on loopback."""

    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.host = f"127.0.0.1:{free.getsockname()[1]}"
        own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
        self.options = {"env": os.environ | own | {"OLLAMA_HOST": self.host}}
        with (home / "log").open("w") as log:
            self.server = subprocess.Popen(
                ["ollama", "serve"], stderr=log, stdout=log, **self.options
            )
        while self.server.poll() is None and self.run("list", check=False).returncode:
            time.sleep(0.2)

    def run(self, *words, check=True):
        return subprocess.run(["ollama", *words], check=check, capture_output=True, **self.options)

    def create(self, name, path):
        self.run("create", name, "-f", f"{path}.embpack/Modelfile")

    def chat(self, name, messages, options=(), **request):
        request |= {"model": name, "messages": messages, "stream": False}
        request["options"] = {"num_thread": 1, "num_predict": 1, **dict(options)}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.host}/api/chat", json.dumps(request).encode()) as answer:
            return json.load(answer)

    def prompt(self, name, messages, **request):
        answer = self.chat(name, messages, _debug_render_only=True, **request)
        return answer["_debug_info"]["rendered_template"]

    def close(self):
        self.server.terminate()
        self.server.wait()


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on PATH")
    yield (server := Ollama(tmp_path_factory.mktemp("ollama")))
    server.close()


@pytest.mark.parametrize("shape", TEMPLATES)
def test_ollama_gives_transformers_prompt(tmp_path, ollama, tiny, tokenizers, shape):
    tokenizer, path = chatting(tokenizers, TEMPLATES[shape]), tmp_path / "a model.gguf"
    model = tiny.pack(tiny("llama", max_position_embeddings=1024), target="gguf")
    embpack.export(model, None, path, tokenizer=tokenizer, check=False)
    ollama.create(shape, path)
    for chat in CHATS:
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        for ours, theirs in ({}, {}), ({"think": False}, {"enable_thinking": False}):
            text = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, tokenize=False, **theirs
            )
            assert ollama.prompt(shape, chat, **ours) == text.removeprefix("<b>")
        assert ollama.chat(shape, chat)["prompt_eval_count"] == len(ids)


@pytest.mark.parametrize("family", ["llama", "qwen3"])  # Ollama runs them in two engines
def test_ollama_stops_at_each_end_token(tmp_path, ollama, tiny, tokenizers, family):
    tokenizer, path = chatting(tokenizers, TEMPLATES["phi"]), tmp_path / "m.gguf"
    model = tiny(family, head_dim=16, tie_word_embeddings=False)
    model.model.embed_tokens.weight[:, 0] = 100  # so that the head's first column decides
    model.lm_head.weight[3, 0] = 100
    tiny.pack(model, bits=8, target="gguf")
    for ends, reason in ([2], "length"), ([2, 3], "stop"):
        model.generation_config.eos_token_id = ends
        embpack.export(model, None, path, tokenizer=tokenizer, check=False, force=True)
        ollama.create(family, path)
        options = {"temperature": 0, "num_predict": 4}
        assert ollama.chat(family, CHATS[0], options)["done_reason"] == reason
