"""Search a text's sentences by meaning, in a table an eighth the size of their float vectors.

pip install 'embpack[sentence-transformers]'
python examples/search.py book.txt --ask "someone grows very tall" --ask "a tea party"
"""

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

import embpack


def sentences_of(paths: list[Path]) -> list[str]:
    text = " ".join(" ".join(path.read_text(encoding="utf-8").split()) for path in paths)
    sentences = re.split(r"""(?<=[.!?]) |(?<=[.!?]["'’”]) """, text)
    return list(dict.fromkeys(one for one in sentences if 20 <= len(one) <= 200))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--ask", action="append", required=True, help="A query; repeat for several")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--budget", type=float, default=4.0, help="Bits for each value")
    parser.add_argument("--vectors", type=Path, help="Also write the float vectors to this .npy")
    options = parser.parse_args()

    sentences = sentences_of(options.texts)
    if len(sentences) < 100:
        parser.error(f"the texts hold {len(sentences)} sentences; give at least 100")
    model = SentenceTransformer(options.model, device="cpu")
    vectors = model.encode(sentences, convert_to_tensor=True, normalize_embeddings=True)
    queries = model.encode(options.ask, convert_to_tensor=True)
    if options.vectors:
        np.save(options.vectors, vectors.numpy())

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "sentences.safetensors"
        embpack.save(embpack.quantize(vectors, budget=options.budget), path)
        table = embpack.load(path)  # mapped from the file, so it may be larger than memory
        print(f"{len(sentences)} sentences: {table.nbytes:,} bytes, from {vectors.nbytes:,}")
        scores, ids = table.topk(queries, 5, metric="cosine")

    float_ids = (queries @ vectors.T).topk(5).indices.tolist()
    for query, best, found, wanted in zip(
        options.ask, scores, ids.tolist(), float_ids, strict=True
    ):
        print(f"\n{query}  ({len({*found} & {*wanted})} of the float vectors' best 5)")
        for score, row in zip(best, found, strict=True):
            print(f"  {score:.2f}  {sentences[row]}")


if __name__ == "__main__":
    main()
