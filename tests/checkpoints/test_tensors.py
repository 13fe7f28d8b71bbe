import numpy as np
import pytest

from attnc.checkpoints.tensors import open_checkpoint


def opened(handmade, **changes):
    tensors = handmade.tensors | changes
    handmade.save({name: t for name, t in tensors.items() if t is not None})
    return open_checkpoint(handmade.folder, handmade.model())


def test_renamed_tensors_are_found(handmade):
    handmade.save({f"text.{name}": t for name, t in handmade.tensors.items()})
    model = handmade.model()
    tensors = open_checkpoint(handmade.folder, model)
    for weight in model.weights:
        assert np.array_equal(tensors.read(weight), handmade.tensors[weight.name])


def test_a_note_appears_only_when_its_tensors_are_there(handmade):
    assert opened(handmade).notes == ()
    extra = {"tower.a": np.zeros(2, np.int8), "text.tower.b": np.zeros(2, np.float32)}
    assert opened(handmade, **extra).notes == ("no images",)


def test_a_copy_of_the_tied_table_is_accepted(handmade):
    tensors = opened(handmade, **{"head.weight": handmade.tensors["embed.weight"].copy()})
    assert "head.weight" not in tensors.entries


def test_a_head_that_differs_from_the_tied_table(handmade, refused):
    head = handmade.tensors["embed.weight"].copy()
    head[-1, -1] += 1e-3
    with refused():
        opened(handmade, **{"head.weight": head})


ZEROS = np.zeros(16, np.float32)
MISMATCHES = {
    "missing": {"layers.1.v.bias": None},
    "misspelt": {"layers.1.v.bias": None, "layers.1.v.biases": ZEROS},
    "shape": {"layers.0.k.weight": np.zeros((48, 16), np.float32)},
    "quantised": {"layers.0.k.weight": np.zeros((16, 48), np.int8)},
    "unused-bias": {"layers.0.k.bias": ZEROS, "layers.1.k.bias": ZEROS},
    "unused-layer": {"layers.2.gain": ZEROS},
    "under-two-names": {"text.layers.0.v.bias": ZEROS},
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_mismatch(handmade, refused, name):
    with refused():
        opened(handmade, **MISMATCHES[name])


def test_another_models_checkpoint_gets_a_short_report(handmade, refused):
    handmade.save({"other": ZEROS})
    with refused():
        open_checkpoint(handmade.folder, handmade.model())
