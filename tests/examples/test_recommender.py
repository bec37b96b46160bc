import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from scipy.stats import mannwhitneyu

import embpack
from embpack.cli import main

ROOT = Path(__file__).parents[2]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "recommender.py"))


@pytest.fixture(scope="module")
def trained(data_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guide")
    ratings = EXAMPLE["read_ratings"](data_dir / "movietweetings" / "ratings.dat")
    return folder, EXAMPLE["run_seed"](ratings, seed=0, epochs=2, save=folder / "trained")


def test_the_guide_runs_and_gives_its_sizes(trained, monkeypatch):
    monkeypatch.chdir(trained[0])
    monkeypatch.syspath_prepend(ROOT)
    guide, names = (ROOT / "docs" / "guides" / "recommender.md").read_text(), {}
    for command in re.findall(r"^embpack (\w+ .*)", guide, re.MULTILINE):
        assert main(shlex.split(command)) == 0
    exec("".join(re.findall(r"```python(.*?)```", guide, re.DOTALL)), names)
    for folder, size in re.findall(r"\| `(\w+)` \| (\S+) MB", guide):
        stored = sum(table.nbytes for table in embpack.load(folder).values())
        assert stored / 1e6 == pytest.approx(float(size), rel=0.04)
    state, one = names["state"], names["one"]
    exact = EXAMPLE["Recommender"](len(state["bags.user.weight"]), names["films"].rows)
    exact.load_state_dict(state)
    expected = exact({"user": one, "film": one, "history": one})
    torch.testing.assert_close(names["score"], expected, atol=0.05, rtol=0)


def test_embpack_beats_pytorch_at_the_same_size_on_real_ratings(trained):
    _, outcomes = trained
    assert outcomes["float32"].auc > 0.78
    for bits in (4, 2):
        theirs, ours = outcomes[f"PyTorch {bits}-bit"], outcomes[f"embpack {bits}-bit"]
        adaptive = outcomes[f"embpack budget {bits + 0.5}"]
        assert adaptive.nbytes <= ours.nbytes == theirs.nbytes
        assert ours.table_error < 0.95 * theirs.table_error
        assert max(adaptive.pooled_error, ours.pooled_error) < theirs.pooled_error
        assert min(ours.auc, adaptive.auc) > theirs.auc - 1e-4


def test_auc_is_scipys_with_ties():
    scores, liked = torch.randint(9, (200,)).float(), torch.randint(2, (200,))
    groups = scores[liked == 1], scores[liked == 0]
    expected = mannwhitneyu(*groups).statistic / len(groups[0]) / len(groups[1])
    assert EXAMPLE["auc"](scores, liked) == pytest.approx(expected)


def test_ratings_as_windows_saves_them_and_a_bad_line(tmp_path):
    lines = [f"{n % 7}::{n % 13:07}::{n % 11}::1365029107" for n in range(120)]
    path = tmp_path / "ratings.dat"
    path.write_text("\r\n".join(lines) + "\r\n\r\n", encoding="utf-8-sig", newline="")
    ratings = EXAMPLE["read_ratings"](path)
    assert ratings.films.tolist() == [n % 13 for n in range(120)]
    assert ratings.liked.tolist() == [n % 11 >= 8 for n in range(120)]
    path.write_text("\n".join([*lines, "1,2,3,4"]))
    with pytest.raises(ValueError, match="line 121"):
        EXAMPLE["read_ratings"](path)
