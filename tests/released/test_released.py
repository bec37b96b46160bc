"""A program written against the last release keeps working. `record.py` made the two files."""

import json
import runpy
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


def breaks(released, today):
    for name, facts in released.items():
        if name not in today:
            yield f"{name} is gone"
            continue
        for fact, value in facts.items():
            repeats_now = (fact, value, today[name].get(fact)) == ("takes", "one", "many")
            if fact != "required" and today[name].get(fact) != value and not repeats_now:
                yield f"{name}: its {fact} was {value}, and is {today[name].get(fact)}"
    for name in today.keys() - released.keys():
        if today[name].get("required") and name.partition("(")[0] in released:
            yield f"{name} is new, and has no default"


def test_every_released_name_parameter_default_and_flag_is_kept():
    released = json.loads((HERE / "surface.json").read_text())
    broken = list(breaks(released, runpy.run_path(str(HERE / "record.py"))["surface"]()))
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("today", "complaint"),
    [
        ({"f(x)": {"position": 0, "default": "1"}, "f(y)": {"default": "2"}, "g": {}}, None),
        ({"f(y)": {"position": 0, "default": "1"}}, "f(x) is gone"),
        ({"f(x)": {"position": 0, "default": "2"}}, "f(x): its default was 1, and is 2"),
        ({"f(x)": {"default": "1"}}, "f(x): its position was 0, and is None"),
        (
            {"f(x)": {"position": 0, "default": "1"}, "f(y)": {"required": True}},
            "f(y) is new, and has no default",
        ),
    ],
)
def test_an_addition_passes_and_a_break_is_named(today, complaint):
    released = {"f": {}, "f(x)": {"position": 0, "default": "1"}}
    assert list(breaks(released, {"f": {}} | today)) == ([complaint] if complaint else [])


def test_models_that_the_release_pickled_whole_load_and_run():
    for model, ids, expected in torch.load(HERE / "models.pt", weights_only=False):
        assert hasattr(model[0], "table")
        torch.testing.assert_close(model(ids), expected, atol=2e-3, rtol=0)
