"""A seeded part of the sweep. `make families` runs all of it, and converts every graph."""

import os
import random

import pytest
import sweep
import zoo

pytest.importorskip("sentence_transformers")
pytest.importorskip("executorch")

DRAWN = random.Random(int(os.environ.get("FAMILIES_SEED", "0"))).sample(zoo.NAMES, 3)


def test_it_covers_sixty_families_and_the_docs_list_them_all():
    assert len({family.model_type for family in zoo.FAMILIES.values()}) >= 60
    page = sweep.PAGE.read_text()
    assert [name for name in zoo.NAMES if f"\n| {name} |" not in page] == []
    assert sweep.FAULT not in page


@pytest.mark.parametrize("name", [*DRAWN, "sparse"])
def test_each_step_is_right(name, tmp_path):
    row = sweep.Row(name, tmp_path, convert=False)
    for step in ("default", "w4", "size", "reload", "command"):
        assert row.cell(step) == (sweep.RIGHT, "")
    assert row.cell("onnx")[0] in (sweep.UNCONVERTED, sweep.REFUSED)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("deepseek_v3", "executorch"),  # its values are narrower than its keys
        ("gemma4_text", "executorch"),  # its layers' heads have two widths
        ("paligemma", "onnx folder"),  # its prompt attends both ways
        ("bart (classifier)", "onnx"),  # it reads the last end token
        ("moonshine", "onnx"),
        ("whisper", "executorch"),
        ("olmo", "onnx"),  # packed, it has no parameter left
    ],
)
def test_an_unusual_family_s_graphs_compute_its_own_function(name, step, tmp_path):
    assert sweep.Row(name, tmp_path, convert=False).cell(step) == (sweep.UNCONVERTED, "")
