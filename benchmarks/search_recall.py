"""The share of each query's 10 float neighbours that `table.topk` and faiss's fast scan find.

    python benchmarks/search_recall.py VECTORS.npy

`examples/search.py --vectors` writes such a file. A thousand of its vectors become the queries.
"""

import sys

import faiss
import numpy as np
import torch

import embpack

K, QUERIES = 10, 1000

vectors = torch.from_numpy(np.load(sys.argv[1])).float()
vectors = vectors[torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))]
queries, rows = vectors[:QUERIES], vectors[QUERIES:]
width, neighbours = rows.shape[1], (queries @ rows.T).topk(K).indices


def recall(found: torch.Tensor, wanted: torch.Tensor = neighbours) -> float:
    return float((found[:, :, None] == wanted[:, None]).any(2).float().mean())


print(f"{len(rows)} rows of width {width}\n{'':44}bytes a row  recall  of the decoded table's")
for bits in 4, 2:
    # The second rotates into a few more columns, to spend the two bytes of a packed row's scale.
    for columns in width, width + 16 // bits:
        name = f"RR{columns}," * (columns > width) + f"PQ{columns * bits // 4}x4fs"
        index = faiss.index_factory(width, name, faiss.METRIC_INNER_PRODUCT)
        index.train(rows.numpy())
        index.add(rows.numpy())
        found = torch.from_numpy(index.search(queries.numpy(), K)[1])
        print(f"{'faiss ' + name:44}{columns * bits / 8:11.1f}{recall(found):8.3f}")
    for settings in (
        {"bits": bits, "group_size": "row", "grid": "centered"},
        {"budget": bits},
        {"budget": bits, "codes": "trellis"},
    ):
        table = embpack.quantize(rows, **settings)
        # The vectors have length 1, so the cosine ranks as their dot product does.
        found = table.topk(queries, K, metric="cosine")[1]
        decoded = (queries @ torch.nn.functional.normalize(table.dequantize()).T).topk(K).indices
        name = ", ".join(f"{key}={value}" for key, value in settings.items())
        size = table.nbytes / table.rows
        print(f"{name:44}{size:11.1f}{recall(found):8.3f}{recall(found, decoded):8.4f}")
