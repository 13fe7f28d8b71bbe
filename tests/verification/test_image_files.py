"""`verify` on real image files."""

import math

import pytest

import attnc
from attnc.runtime.genai_session import GenaiSession
from attnc.verification.image_files import compare_image_files
from attnc.verification.transformers_images import transformers_images
from tests.support.built import change_json, copy
from tests.support.towers import TOWERS, seeing


def compared(name, tmp_path, ours=(), **theirs):
    """`ours` edits the text of genai's processor config, and `theirs` the checkpoint's."""
    weights = copy(seeing(name).folder, tmp_path, "weights")
    change_json(weights / "preprocessor_config.json", lambda config: config.update(theirs))
    folder = attnc.compile(seeing(name).spec, tmp_path / "model", capacity=64).folder
    text = (file := folder / "processor_config.json").read_text()
    for old, new in ours:
        assert old in text
        text = text.replace(old, new)
    file.write_text(text)
    notes = []
    session = GenaiSession(folder, threads=1)
    [outcome] = compare_image_files(session, transformers_images(weights), notes)
    return outcome, " ".join(notes)


@pytest.mark.parametrize(
    "name", [n if n == "qwen3_vl" else pytest.param(n, marks=pytest.mark.matrix) for n in TOWERS]
)
def test_verify_passes_and_lists_what_only_genai_can_mend(name):
    verdict = attnc.verify(seeing(name).spec, capacity=1024)
    assert verdict.passed, str(verdict)
    assert {"image files", "adjacent images"} <= {o.scenario for o in verdict.outcomes}
    assert "transparency" in str(verdict) and "EXIF" in str(verdict)


def test_the_published_sizes_pass_and_show_genais_rounding(tmp_path):
    sizes = (": 256,", ": 65536,"), (": 4096,", ": 16777216,")
    size = {"shortest_edge": 65536, "longest_edge": 16777216}
    outcome, notes = compared("qwen3_vl", tmp_path, sizes, size=size)
    assert outcome.passed, outcome
    assert "halfway" in notes


@pytest.mark.parametrize(
    ("theirs", "finite"),
    [
        ({"image_mean": [0.48, 0.46, 0.41]}, True),
        ({"size": {"shortest_edge": 256, "longest_edge": 2048}}, False),
    ],
    ids=["another mean", "another size"],
)
def test_another_processor_fails(theirs, finite, tmp_path):
    outcome, notes = compared("qwen3_vl", tmp_path, **theirs)
    assert not outcome.passed and math.isfinite(outcome.error) == finite
    assert ("other pixels" if finite else "other tokens or positions") in notes


def test_a_checkpoint_without_a_processor_config_has_none(tmp_path):
    assert transformers_images(tmp_path) is None
