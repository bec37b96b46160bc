"""Answers requests, one JSON line each, with Python's stock loaders. It runs without embpack."""

import importlib.util
import json
import sys
import traceback

import numpy as np

NEW_TOKENS = 6


def sentence_transformers(lines, texts, task, **_):
    """Through the lines that the export printed."""
    exec("\n".join(lines[:2]), names := {})
    if task == "text-classification":
        return names["model"].predict(list(zip(texts, texts[::-1], strict=True))).tolist()
    return names["model"].encode(texts, convert_to_tensor=True).to_dense().tolist()


def optimum(folder, lines, texts, task, output, sound=None, **_):
    import torch
    import transformers

    exec("\n".join(lines[:2]), names := {})
    model, tokenizer = names["model"], transformers.AutoTokenizer.from_pretrained(folder)
    side = "left" if task == "text-generation" else "right"
    inputs = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    if sound:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        inputs = extractor(sound, sampling_rate=16_000, return_tensors="pt")
    if output != "ids":
        return model(**inputs)[output][0].tolist()
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "return_dict_in_generate": True}
    ids = model.generate(**inputs, **options).sequences[0]
    if task == "text-generation":  # without the first text's padding
        ids = ids[int(torch.sum(inputs["attention_mask"][0] == 0)) :]
    return ids.tolist()


def genai(lines, texts, **_):
    import onnxruntime_genai as og

    start = lines.index("import onnxruntime_genai")
    exec("\n".join(lines[start : start + 2]), names := {})
    model = names["model"]
    ids, parameters = og.Tokenizer(model).encode(texts[0]), og.GeneratorParams(model)
    parameters.set_search_options(max_length=len(ids) + NEW_TOKENS, do_sample=False)
    generator = og.Generator(model, parameters)
    generator.append_tokens(ids)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()


def session(file, ids, **_):
    """ONNX Runtime alone, of whichever release is first on the path."""
    import onnxruntime

    opened, ids = onnxruntime.InferenceSession(file), np.array([ids])
    known = {"attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    known["position_ids"] = np.arange(ids.size)[None]
    feeds = {
        spec.name: np.zeros((1, spec.shape[1], 0, spec.shape[3]), np.float32)
        if spec.name.startswith("past")
        else known.get(spec.name, ids)
        for spec in opened.get_inputs()
    }
    return opened.run(None, feeds)[0][0].tolist()


if __name__ == "__main__":
    assert importlib.util.find_spec("embpack") is None
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        request = json.loads(line)
        try:
            answer = {"result": globals()[request["loader"]](**request)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)
