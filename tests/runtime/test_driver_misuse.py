"""The driver under threads, a changing folder and arguments of the wrong type."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import attnc
from attnc import Driver
from attnc.runtime import driver as driver_module
from tests.support import tiny_tokenizer as special
from tests.support.built import built, change_json, copy
from tests.support.kv import refusal, transcript
from tests.support.tiny_configs import PATCH


@pytest.fixture
def folder(handmade):
    return attnc.compile(handmade.spec, handmade.out).folder


def test_media_graphs_are_those_of_the_folder_as_it_was_opened(tmp_path, monkeypatch):
    step = [[20, special.IMAGE, special.IMAGE, 21]]
    picture = {
        "pixel_values": np.full((1, 2, 3 * PATCH**2), 0.5),
        "pixel_position_ids": np.zeros((1, 2, 2), int),
    }
    want = Driver(built("gemma4"), threads=1).step(step, picture)
    copy(built("gemma4"), tmp_path)
    monkeypatch.chdir(tmp_path)
    driver = Driver("model", threads=1)
    shutil.rmtree("model", ignore_errors=True)
    monkeypatch.chdir(tmp_path.parent)
    np.testing.assert_array_equal(driver.step(step, picture), want)


def test_a_compile_during_loading_is_noticed(folder, monkeypatch):
    load = driver_module.LoadedGraph

    def load_after_a_compile(*arguments):
        change_json(folder / "attnc.json", lambda data: data["weights"].update(fingerprint="new"))
        return load(*arguments)

    monkeypatch.setattr(driver_module, "LoadedGraph", load_after_a_compile)
    assert "compiled again while it was loading" in refusal(Driver, folder)


def test_threads_take_turns(folder):
    shared, alone = (Driver(folder, threads=1) for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(shared.step, [[[7, 8, 9]]] * 20))
    alone.step([[7, 8, 9] * 20])
    np.testing.assert_allclose(shared.step([[5]]), alone.step([[5]]), atol=1e-4)


@pytest.mark.parametrize(
    ("length", "kept"), [(np.array([2, 1]), (2, 1)), (np.array(2), (2, 2)), (np.int32(1), (1, 1))]
)
def test_numpy_integers_are_lengths(folder, length, kept):
    driver = Driver(folder, batch=np.int64(2), threads=1)
    driver.step(np.array([[1, 2, 3], [4, 5, 6]]))
    driver.rewind(length)
    assert driver.lengths == kept


def test_wrong_types_are_named(folder, snapshot):
    told = [("Driver(None)", refusal(Driver, None))]
    for settings in (
        {"batch": 2.0},
        {"batch": "2"},
        {"threads": 1.5},
        {"threads": -1},
        {"max_length": 8.5},
        {"provider": 1},
        {"session_options": {"threads": 1}},
    ):
        told.append((f"Driver(**{settings})", refusal(Driver, folder, **settings)))
    driver = Driver(folder, threads=1)
    driver.step([[1, 2, 3]])
    for name, *arguments in (
        ("rewind", 1.0),
        ("rewind", "1"),
        ("rewind", None),
        ("rewind", np.array([[1]])),
        ("reset", True),
        ("output", ["logits"]),
        ("step", "text"),
        ("step", [[1]], [1.0]),
        ("step", [[1]], {"pixel_values": "cat.png"}),
    ):
        told.append((f"{name}{tuple(arguments)}", refusal(getattr(driver, name), *arguments)))
    snapshot(transcript(told))
    assert driver.lengths == (3,)
