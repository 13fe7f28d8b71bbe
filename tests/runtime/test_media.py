"""The 12B's layout with images and audio, against transformers' own two mask paths."""

import wave

import numpy as np
import onnxruntime_genai as og
import pytest
import torch
from PIL import Image

import attnc
from attnc import manifest
from attnc.prompts.encoder import Encoder
from attnc.runtime.chat import text
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.media import checked_media
from tests.support import tiny_tokenizer as special
from tests.support.built import built, change_json, command, copy
from tests.support.kv import refusal, transcript
from tests.support.parity import errors
from tests.support.tiny import tiny
from tests.support.tiny_configs import PATCH, SAMPLES

LOCAL = "window(8) and (causal or same_block(image))"
RULES = {
    "within_window": (),
    "everywhere": (
        ("mask = causal", "mask = causal or same_block(image)"),
        (LOCAL, "(causal and window(8)) or same_block(image)"),
    ),
}
IMAGE_SCENARIOS = ["adjacent images", "image in a second turn"]
PICTURE = {
    "pixel_values": np.full((1, 2, 3 * PATCH**2), 0.5),
    "pixel_position_ids": np.zeros((1, 2, 2), int),
}


def reference_for(rule):
    """`everywhere` is transformers' plain forward call; the other is its static-cache path."""
    model = tiny("gemma4").model

    def reference(ids, media=None):
        media = {name: torch.tensor(array) for name, array in (media or {}).items()}
        inputs = {"mm_token_type_ids": (torch.tensor([ids]) == special.IMAGE).long()}
        if rule == "within_window":
            inputs["attention_mask"] = model.create_masks_for_generate(
                model.config,
                torch.zeros(1, len(ids), 1),
                None,
                None,
                torch.arange(len(ids))[None],
                inputs["mm_token_type_ids"],
            )
        if "pixel_values" in media:
            inputs["pixel_values"] = media["pixel_values"]
            inputs["image_position_ids"] = media["pixel_position_ids"]
        if "audio_embeds" in media:
            inputs["input_features"] = media["audio_embeds"]
            inputs["input_features_mask"] = torch.ones(media["audio_embeds"].shape[:2], dtype=bool)
        return tiny("gemma4").logits(ids, **inputs)

    return reference


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("runtime", "options"),
    [
        ("genai", {}),
        ("driver", {}),
        ("genai", {"form": "internal"}),
        ("driver", {"form": "internal", "logits": "all"}),
        ("genai", {"provider": "cuda"}),
        ("driver", {"provider": "cuda", "io": "explicit"}),
    ],
)
def test_text_images_and_audio_match_through_decode(rule, runtime, options):
    found = errors(built("gemma4", *RULES[rule], **options), reference_for(rule), runtime)
    assert {"adjacent images", "audio", "long second turn"} <= set(found)
    assert runtime == "genai" or "image in a second turn" in found
    assert max(found.values()) < 1e-3, found


@pytest.mark.parametrize(
    "edits",
    [
        (("window(8)", "window(7)"),),
        (("window(8)", "window(9)"),),
        ((LOCAL, "window(8) and causal"),),
        RULES["everywhere"],
    ],
    ids=["window of 7", "window of 9", "overlay off", "the other rule"],
)
def test_a_wrong_mask_would_fail(edits):
    folder = built("gemma4", *edits)
    found = errors(folder, reference_for("within_window"), "driver", only=IMAGE_SCENARIOS)
    assert min(found.values()) > 0.01


def test_the_driver_batches_images_and_takes_them_in_any_turn():
    random, reference = np.random.default_rng(0), reference_for("within_window")
    pixels = random.random((3, 3, 3 * PATCH**2), np.float32)
    positions = random.integers(4, size=(3, 3, 2))
    positions[1, 2] = -1

    def images(chosen):
        return {"pixel_values": pixels[chosen], "pixel_position_ids": positions[chosen]}

    three, two = [20, *[special.IMAGE] * 3, 21], [*[special.IMAGE] * 2, 22]
    driver = attnc.Driver(built("gemma4"), batch=2)
    driver.step([three, two], images([0, 1]))
    got = driver.step([[23], three], images([2]))
    np.testing.assert_allclose(got[0], reference([*three, 23], images([0]))[-1], atol=1e-3)
    np.testing.assert_allclose(got[1], reference(two + three, images([1, 2]))[-1], atol=1e-3)


def test_media_that_does_not_fit_is_refused(snapshot):
    driver, session = attnc.Driver(built("gemma4")), GenaiSession(built("gemma4"))
    pair = [[20, special.IMAGE, special.IMAGE, 21]]
    cases = {
        "no image": (pair, None),
        "no placeholders": ([[20, 21]], PICTURE),
        "no positions": (pair, {"pixel_values": PICTURE["pixel_values"]}),
        "misspelt": (pair, {"pixel_value": PICTURE["pixel_values"]}),
        "wrong frames": ([[special.AUDIO, 20]], {"audio_embeds": np.zeros((1, 1, SAMPLES + 1))}),
    }
    told = [(name, refusal(driver.step, *case)) for name, case in cases.items()]
    mute = manifest.read(built("gemma4"))["contract"]["media"] | {"audio_token": None}
    clip = {"audio_embeds": np.zeros((1, 1, SAMPLES))}
    told.append(("no audio graph", refusal(checked_media, clip, [[20]], mute)))
    session.step([[20]])
    told.append(("a second turn in genai", refusal(session.step, pair, PICTURE)))
    session.reset(batch=2)
    told.append(("a batch in genai", refusal(session.step, [*pair, [20]], PICTURE)))
    snapshot(transcript(told))


@pytest.fixture
def files(tmp_path):
    random = np.random.default_rng(0)
    for name, shape in (("wide.png", (30, 90, 3)), ("tall é.png", (80, 40, 3))):
        Image.fromarray(random.integers(256, size=shape, dtype=np.uint8)).save(tmp_path / name)
    with wave.open(str(tmp_path / "clip.wav"), "wb") as clip:
        clip.setparams((1, 2, 16000, 0, "NONE", ""))
        clip.writeframes(random.integers(-9000, 9000, 12 * SAMPLES - 7, dtype=np.int16).tobytes())
    return [tmp_path / "wide.png", tmp_path / "tall é.png"], tmp_path / "clip.wav"


def test_real_files_through_stock_genai_and_no_media_in_its_second_turn(files):
    images, clip = files
    model = og.Model(str(built("gemma4", capacity=512)))
    inputs = model.create_multimodal_processor()(
        "<bos>a<|image|>b<|audio|>c",
        images=og.Images.open(str(images[0])),
        audios=og.Audios.open(str(clip)),
    )
    ids = inputs["input_ids"].as_numpy()[0].tolist()
    names = ("pixel_values", "pixel_position_ids", "audio_embeds")
    media = {name: inputs[name].as_numpy() for name in names}
    assert ids.count(special.IMAGE) > 8
    assert ids.count(special.AUDIO) == 12
    generator = og.Generator(model, og.GeneratorParams(model))
    generator.set_inputs(inputs)
    for _ in range(3):
        want = reference_for("within_window")(ids, media)[-1]
        np.testing.assert_allclose(generator.get_logits()[0, 0], want, atol=1e-3)
        generator.generate_next_token()
        ids += generator.get_next_tokens().tolist()
    generator.get_logits()
    with pytest.raises(RuntimeError, match="first_turn_only"):
        generator.set_inputs(inputs)


def encoded(folder, prompt, *files):
    turn = [{"role": "user", "content": prompt}]
    return text.encoded(GenaiSession(folder), Encoder(folder), turn, *files)


def test_a_chat_keeps_its_images_for_later_turns(files):
    images, _ = files
    folder = built("gemma4", capacity=512)
    chat = attnc.Chat(folder)
    list(chat.send("what?", images=images[:1], max_tokens=2))
    for more in ([], images[1:]):
        said = "".join(chat.send("and?", images=more, max_tokens=1))
        session = GenaiSession(folder)
        seen = images[: 1 + len(more)]
        ids, media = text.encoded(session, Encoder(folder), chat.messages[:-1], seen)
        logits = reference_for("within_window")(ids, media)[-1]
        logits[[special.IMAGE, special.AUDIO, special.VIDEO]] = -np.inf
        assert said == text.tokenizer_of(session).create_stream().decode(int(logits.argmax()))


def test_run_answers_about_two_images_and_a_clip(files, capsys):
    images, clip = files
    folder = built("gemma4", capacity=512)
    session = GenaiSession(folder)
    ids, media = encoded(folder, "<|image|><|image|><|audio|>what?", images, clip)
    assert ids[0] == special.BOS
    assert [ids.count(t) for t in (special.BOS, special.BEGIN_IMAGE, special.AUDIO)] == [1, 2, 12]
    reply = []
    for _ in range(6):
        logits = reference_for("within_window")(ids + reply, media)[-1]
        logits[[special.IMAGE, special.AUDIO, special.VIDEO]] = -np.inf
        reply.append(int(logits.argmax()))
    stream = text.tokenizer_of(session).create_stream()
    want = "".join(map(stream.decode, reply))

    flags = ["--image", images[0], "--image", images[1], "--audio", clip, "--max-tokens", 6]
    assert command(capsys, "run", folder, "what?", *flags) == (0, f"{want}\n", "")
    assert command(capsys, "run", folder, "what?", "--max-tokens", 6)[1] != f"{want}\n"


def test_files_that_run_cannot_use(files, tmp_path, snapshot):
    images, clip = files
    folder, text_only = built("gemma4", capacity=512), copy(built("llama"), tmp_path)
    jpeg, cut = tmp_path / "whole.jpg", tmp_path / "cut.jpg"
    Image.open(images[0]).save(jpeg, comment=b"a thumbnail ends like this: \xff\xd9")
    cut.write_bytes(jpeg.read_bytes()[:-100])
    jpeg.write_bytes(jpeg.read_bytes() + b"a video may follow: \xff\xda")
    assert "pixel_values" in encoded(folder, "<|image|>a", [jpeg])[1]
    unreadable = refusal(attnc.run, folder, "a", audio=jpeg).splitlines()
    told = [
        ("missing", refusal(attnc.run, folder, "a", images=[tmp_path / "none.png"])),
        ("not an image", refusal(attnc.run, folder, "a", images=[clip])),
        ("truncated", refusal(attnc.run, folder, "a", images=[cut])),
        ("not audio", f"{unreadable[0]}\n{unreadable[-1]}"),
        ("too few markers", refusal(attnc.run, folder, "<|image|>a", images=images)),
        ("a text model", refusal(attnc.run, text_only, "a", audio=clip)),
    ]
    unmarked = copy(folder, tmp_path, "unmarked")
    change_json(unmarked / "tokenizer.json", lambda data: data["added_tokens"].pop(special.IMAGE))
    told.append(("another tokenizer", refusal(attnc.run, unmarked, "a", images=images)))
    snapshot(transcript(told))
