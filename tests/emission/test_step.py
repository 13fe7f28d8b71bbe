"""What the graph itself refuses, fed through plain onnxruntime with no driver in between."""

import numpy as np
import onnxruntime
import pytest

from tests.support.masked import BLOCK, Masked, text

FORMS = ["internal", "external", "maskless"]


class Bare:
    def __init__(self, folder, batch=1, slots=32):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        sizes = {"batch": batch, "past": 0, "capacity": slots, "ring": slots, "kept": 1}
        self.caches = {
            given.name: np.zeros([sizes.get(n, n) for n in given.shape], "f4")
            for given in self.session.get_inputs()
            if given.name.startswith("past")
        }

    def step(self, ids, mask=None, **counts):
        inputs = {"input_ids": ids, **({"attention_mask": mask} if mask else counts)}
        arrays = {name: np.array(value, np.int64) for name, value in inputs.items()}
        logits, *present = self.session.run(None, arrays | self.caches)
        self.caches = dict(zip(self.caches, present, strict=True))
        return logits


@pytest.mark.parametrize("form", [*FORMS, "gqa"])
@pytest.mark.parametrize("short_row", [[0, 1, 1, 1], [1, 0, 1, 1], [0, 0, 0, 0], [1, 2, 0, 0]])
def test_padding_anywhere_but_on_the_right_is_an_error(tmp_path, form, short_row):
    bare = Bare(Masked(tmp_path).compile(form=form), batch=2)
    with pytest.raises(Exception, match="attention_mask_must_be_padded_on_the_right"):
        bare.step([text(4), text(4)], [[1, 1, 1, 1], short_row])


@pytest.mark.parametrize("form", FORMS)
def test_a_mask_whose_gaps_were_closed_up_is_an_error(tmp_path, form):
    bare = Bare(Masked(tmp_path).compile(form=form), batch=2)
    bare.step([text(4), text(4)], [[1, 1, 1, 1], [1, 1, 0, 0]])
    with pytest.raises(Exception, match="a_token_of_each_row_in_the_step"):
        bare.step([[11], [12]], [[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])


@pytest.mark.parametrize(
    ("form", "mask"), [*((form, "causal") for form in FORMS), ("external", "causal and window(4)")]
)
def test_the_last_position_runs_and_the_next_is_an_error(tmp_path, form, mask):
    model = Masked(tmp_path, mask)
    bare, tokens = Bare(model.compile(form=form, capacity=16)), text(16)
    bare.step([tokens[:15]], [[1] * 15])
    logits = bare.step([tokens[15:]], [[1] * 16])
    np.testing.assert_allclose(logits[0, 0], model.reference(tokens)[-1], atol=1e-3)
    with pytest.raises(Exception, match="the_length_is_beyond_the_capacity_of_16_tokens"):
        bare.step([[11]], [[1] * 17])


@pytest.mark.parametrize("form", ["external", "maskless"])
def test_a_mask_as_long_as_the_buffer_gives_the_same_logits(tmp_path, form):
    """genai sends such a mask under graph capture."""
    model = Masked(tmp_path)
    bare, tokens = Bare(model.compile(form=form, provider="cuda")), text(9)
    for start, stop in [(0, 5), (5, 6), (6, 9)]:
        logits = bare.step([tokens[start:stop]], [[1] * stop + [0] * (32 - stop)])
        np.testing.assert_allclose(logits[0, 0], model.reference(tokens)[stop - 1], atol=1e-3)


@pytest.mark.parametrize("form", ["internal", "external"])
def test_a_step_may_not_end_inside_a_run(tmp_path, form):
    bare = Bare(Masked(tmp_path, "causal or same_block(image)").compile(form=form))
    with pytest.raises(Exception, match="must_not_end_inside_an_image"):
        bare.step([[11, BLOCK, BLOCK]], [[1, 1, 1]])
    bare.step([[11, BLOCK, 12]], [[1, 1, 1]])
    assert np.isfinite(bare.step([[BLOCK]], [[1] * 4])).all()  # as sampling could produce


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
def test_a_negative_id_is_an_error_and_not_a_row_from_the_end(tmp_path, provider):
    bare = Bare(Masked(tmp_path).compile(provider=provider))
    with pytest.raises(Exception, match="a_token_id_is_negative"):
        bare.step([[11, -10, 12]], [[1] * 3])


def test_a_prefix_must_arrive_in_one_step(tmp_path):
    bare = Bare(Masked(tmp_path, "causal or prefix(4)").compile())
    bare.step([text(3)], [[1] * 3])
    with pytest.raises(Exception, match="prefix_block_of_4_tokens_must_arrive_in_one_step"):
        bare.step([text(3)], [[1] * 6])


def test_a_ring_shorter_than_its_window_is_an_error_once_it_would_wrap(tmp_path):
    bare = Bare(Masked(tmp_path, "causal and window(8)").compile(), slots=6)
    bare.step([text(6)], [[1] * 6])
    with pytest.raises(Exception, match="fewer_slots_than_its_window_of_8"):
        bare.step([[11]], [[1] * 7])


def test_a_ring_longer_than_its_window_is_right_or_an_error(tmp_path):
    model, tokens = Masked(tmp_path, "causal and window(8)"), text(30)
    bare = Bare(model.compile(), slots=11)
    bare.step([tokens[:29]], [[1] * 29])
    logits = bare.step([tokens[29:]], [[1] * 30])
    np.testing.assert_allclose(logits[0, 0], model.reference(tokens)[-1], atol=1e-3)


@pytest.mark.parametrize("nonpad", [2, 1, 6])
def test_explicit_counts_that_do_not_describe_the_step_are_an_error(tmp_path, nonpad):
    """2 is the classic mistake: the count from before the write."""
    bare = Bare(Masked(tmp_path).compile(io="explicit"))
    with pytest.raises(Exception, match="nonpad_kv_seqlen_must_be_write_indices_plus"):
        bare.step([text(3)], write_indices=[2], nonpad_kv_seqlen=[nonpad], position_ids=[[2, 3, 4]])


@pytest.mark.parametrize("mask", ["causal", "causal and window(4)"])
def test_an_explicit_row_may_sit_a_step_out(tmp_path, mask):
    model, rows = Masked(tmp_path, mask), np.array([text(16), text(16, seed=1)])
    bare = Bare(model.compile(io="explicit"), batch=2, slots=4 if "window" in mask else 32)
    done = np.zeros(2, int)
    for counts in [[6, 0], [1, 7], [0, 1], [0, 5], [3, 0], [1, 1]]:
        positions = done[:, None] + np.arange(max(counts))
        ids = np.where(
            positions < (done + counts)[:, None], np.take_along_axis(rows, positions, 1), 0
        )
        logits = bare.step(
            ids, write_indices=done, nonpad_kv_seqlen=done + counts, position_ids=positions
        )
        done = done + counts
        for row in np.flatnonzero(counts):
            expected = model.reference(rows[row].tolist())[done[row] - 1]
            np.testing.assert_allclose(logits[row, 0], expected, atol=1e-3)
