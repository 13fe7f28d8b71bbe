"""The tutorial's SmolVLM-256M, on its real weights."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

import attnc

EXAMPLES = Path(__file__).resolve().parents[2] / "docs/examples"
SPEC = EXAMPLES / "smolvlm.kv"
HUB_ID = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return attnc.compile(SPEC, tmp_path_factory.mktemp("smolvlm") / "model", capacity=1024).folder


@pytest.fixture
def drawing(tmp_path):
    image = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(image).ellipse((170, 90, 470, 390), fill="red")
    image.save(tmp_path / "circle.png")
    return tmp_path / "circle.png"


def test_it_is_formatted_and_right_when_shrunk():
    assert attnc.fmt(SPEC, check=True) == []
    verdict = attnc.verify(SPEC, shrink=True)
    assert "adjacent images" in [outcome.scenario for outcome in verdict.outcomes]
    assert verdict.passed, str(verdict)


@pytest.mark.hub
def test_an_image_in_three_tiles_and_a_reply_match_transformers(folder, drawing):
    processor = transformers.AutoProcessor.from_pretrained(HUB_ID)
    text = "<|im_start|>User:<image>Describe it.<end_of_utterance>\nAssistant:"
    image = Image.open(drawing).crop((0, 100, 640, 380))
    inputs = processor(text=text, images=[image], size={"longest_edge": 1024}, return_tensors="pt")
    assert inputs["pixel_values"].shape[1] == 3

    driver, ids = attnc.Driver(folder), inputs["input_ids"][0].tolist()
    ours = [driver.step([ids], {"pixel_values": inputs["pixel_values"][0].numpy()})[0]]
    for _ in range(8):
        ids.append(int(ours[-1].argmax()))
        ours.append(driver.step([ids[-1:]])[0])
    del driver

    model = transformers.AutoModelForImageTextToText.from_pretrained(HUB_ID, dtype="float32")
    with torch.no_grad():
        theirs = model(torch.tensor([ids]), pixel_values=inputs["pixel_values"]).logits[0, -9:]
    np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-3, rtol=0)


@pytest.mark.hub
def test_the_script_describes_a_picture(folder, drawing, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["describe.py", str(folder), str(drawing)])
    runpy.run_path(str(EXAMPLES / "describe.py"))
    said = capsys.readouterr().out.lower()
    assert "red" in said and "circle" in said, said
