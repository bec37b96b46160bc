"""Trains a small recommender on MovieTweetings, and compares ways to shrink its tables.

    python examples/recommender.py path/to/ratings.dat

The task is to tell whether a user gave a film 8 or more out of 10. The model sees three sparse
features: the user, the film, and a bag of the films that the user rated in the training part.
"""

import argparse
import csv
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import embpack

Table = embpack.PackedTable | embpack.AdaptiveTable

WIDTH = 64
HISTORY = 20  # the most films in a user's bag
MODES = {"user": "sum", "film": "sum", "history": "mean"}
PYTORCH_PREPACK = {
    8: torch.ops.quantized.embedding_bag_byte_prepack,
    4: torch.ops.quantized.embedding_bag_4bit_prepack,
    2: torch.ops.quantized.embedding_bag_2bit_prepack,
}


@dataclass
class Ratings:
    users: Tensor
    films: Tensor
    liked: Tensor


class Outcome(NamedTuple):
    nbytes: int
    table_error: float  # relative, with every row counted once
    pooled_error: float  # relative, in what the model reads for the held-out ratings
    auc: float


def read_ratings(path: Path) -> Ratings:
    """Lines of `user::film::rating::timestamp`. Ids are renumbered from 0."""
    rows = []
    with path.open(encoding="utf-8-sig", newline="") as file:
        for number, fields in enumerate(csv.reader(file, delimiter=":"), 1):
            if fields:
                try:
                    rows.append([int(fields[0]), int(fields[2]), int(fields[4])])
                except (IndexError, ValueError):
                    raise ValueError(f"line {number} is not user::film::rating::time") from None
    if len(rows) < 100:
        raise ValueError(f"{len(rows)} ratings are too few to train on")
    users, films, stars = torch.tensor(rows).unbind(1)
    users, films = (ids.unique(return_inverse=True)[1] for ids in (users, films))
    return Ratings(users, films, (stars >= 8).float())


class Features:
    """Turns a batch of ratings into each feature's ids and bag lengths."""

    def __init__(self, ratings: Ratings, train: Tensor):
        self.ratings = ratings
        seen: list[list[int]] = [[] for _ in range(int(ratings.users.max()) + 1)]
        for user, film in torch.stack([ratings.users, ratings.films], 1)[train].tolist():
            seen[user].append(film)
        self.history = torch.tensor([(films + [-1] * HISTORY)[:HISTORY] for films in seen])

    def __call__(self, batch: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        users, films = self.ratings.users[batch], self.ratings.films[batch]
        history = self.history[users]
        kept = (history >= 0) & (history != films[:, None])
        ones = torch.ones_like(users)
        return {
            "user": (users, ones),
            "film": (films, ones),
            "history": (history[kept], kept.sum(1)),
        }


class Recommender(nn.Module):
    """A factorization model in the manner of SVD++, with the biases held in the tables too."""

    def __init__(self, users: int, films: int):
        super().__init__()
        rows = {"user": users, "film": films, "history": films}
        self.bags = nn.ModuleDict(
            {name: nn.EmbeddingBag(rows[name], WIDTH, mode=mode) for name, mode in MODES.items()}
        )
        for bag in self.bags.values():
            nn.init.normal_(bag.weight, std=0.02)
        self.linear = nn.Linear(len(MODES) * WIDTH, 1)

    def forward(self, features: dict[str, tuple[Tensor, Tensor]]) -> Tensor:
        return self.score(self.pool(features))

    def pool(self, features: dict[str, tuple[Tensor, Tensor]]) -> Tensor:
        pooled = [self.bags[name](ids, n.cumsum(0) - n) for name, (ids, n) in features.items()]
        return torch.cat(pooled, 1)

    def score(self, pooled: Tensor) -> Tensor:
        user, film, history = pooled.split(WIDTH, 1)
        return ((user + history) * film).sum(1) + self.linear(pooled)[:, 0]


def train_model(features: Features, train: Tensor, epochs: int) -> Recommender:
    ratings = features.ratings
    model = Recommender(int(ratings.users.max()) + 1, int(ratings.films.max()) + 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, fused=True)
    for _ in range(epochs):
        for batch in train[torch.randperm(len(train))].split(1024):
            logits = model(features(batch))
            loss = nn.functional.binary_cross_entropy_with_logits(logits, ratings.liked[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model.requires_grad_(False)


def auc(scores: Tensor, liked: Tensor) -> float:
    """The chance that a liked film outscores another, with ties counted as half."""
    others, positives = scores[liked == 0].sort().values, scores[liked == 1]
    below = torch.searchsorted(others, positives) + torch.searchsorted(
        others, positives, right=True
    )
    return float(below.double().mean()) / 2 / len(others)


def relative_error(values: Tensor, exact: Tensor) -> float:
    return float((values - exact).norm() / exact.norm())


def packings(weight: Tensor, counts: Tensor) -> dict[str, Table]:
    """The table by each method. At each bit width, none is larger than PyTorch's."""
    tables: dict[str, Table] = {}
    for bits, prepack in PYTORCH_PREPACK.items():
        theirs = tables[f"PyTorch {bits}-bit"] = embpack.from_fused(prepack(weight), bits=bits)
        tables[f"embpack {bits}-bit"] = embpack.quantize(weight, bits=bits, group_size="row")
        if bits < 8:
            budget = theirs.bits_per_weight
            tables[f"embpack budget {budget}"] = embpack.quantize(
                weight, budget=budget, importance=counts
            )
    return tables


def run_seed(
    ratings: Ratings, seed: int, epochs: int, save: Path | None = None
) -> dict[str, Outcome]:
    """Train once, then measure each method on the same held-out fifth."""
    torch.manual_seed(seed)
    order = torch.randperm(len(ratings.liked))
    held_out, train = order[: len(order) // 5], order[len(order) // 5 :]
    features = Features(ratings, train)
    model = train_model(features, train, epochs)

    methods: dict[str, dict[str, Table]] = defaultdict(dict)
    counts = {}
    for name, (ids, _) in features(train).items():
        weight = model.bags[name].weight
        counts[f"bags.{name}"] = torch.bincount(ids, minlength=len(weight))
        for method, table in packings(weight, counts[f"bags.{name}"]).items():
            methods[method][name] = table
    if save is not None:
        save.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), save / "model.pt")
        save_file(counts, save / "counts.safetensors")

    inputs, liked = features(held_out), ratings.liked[held_out]
    ids, lengths = (torch.cat(parts) for parts in zip(*inputs.values(), strict=True))
    offsets = nn.functional.pad(lengths.cumsum(0), (1, 0))
    weights, exact = torch.cat([bag.weight for bag in model.bags.values()]), model.pool(inputs)
    outcomes = {"float32": Outcome(weights.nbytes, 0.0, 0.0, auc(model.score(exact), liked))}
    for method, tables in methods.items():
        pooled = embpack.TableCollection(tables, mode=MODES).bag(ids, offsets)
        outcomes[method] = Outcome(
            sum(table.nbytes for table in tables.values()),
            relative_error(torch.cat([table.dequantize() for table in tables.values()]), weights),
            relative_error(pooled, exact),
            auc(model.score(pooled), liked),
        )
    return outcomes


def show(runs: list[dict[str, Outcome]]) -> None:
    print(f"Means over {len(runs)} seeds")
    print(f"{'':<20}{'kB':>6}{'table error':>13}{'pooled error':>14}{'AUC':>9}  AUC less float32's")
    for method in runs[0]:
        size, table_error, pooled_error, area = map(
            mean, zip(*(run[method] for run in runs), strict=True)
        )
        changes = [run[method].auc - run["float32"].auc for run in runs]
        spread = stdev(changes) if len(runs) > 1 else 0.0
        print(
            f"{method:<20}{size / 1000:>6.0f}{table_error:>13.4f}{pooled_error:>14.4f}{area:>9.5f}"
            f"  {mean(changes):+z.5f} +- {spread:.5f}"
        )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", type=Path, help="MovieTweetings' ratings.dat")
    parser.add_argument("--seeds", type=int, default=3, choices=range(1, 101), metavar="N")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save", type=Path, metavar="DIR", help="for the model and its counts")
    arguments = parser.parse_args(argv)
    try:
        ratings = read_ratings(arguments.ratings)
    except (OSError, ValueError) as error:
        parser.error(f"{arguments.ratings}: {error}")
    seeds = range(arguments.seeds)
    show([run_seed(ratings, seed, arguments.epochs, arguments.save) for seed in seeds])


if __name__ == "__main__":
    main()
