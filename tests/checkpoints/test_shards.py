import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnc import AttncError
from attnc.checkpoints.shards import INDEX, read_entries


def whole(entry):
    return entry.rows(1, 0, 1).reshape(entry.shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("sharded", [False, True])
def test_reads_what_the_safetensors_library_wrote(handmade, dtype, sharded):
    handmade.tensors = {name: t.astype(dtype) for name, t in handmade.tensors.items()}
    handmade.save()
    if sharded:
        handmade.shard()
    entries = read_entries(handmade.folder)
    assert entries.keys() == handmade.tensors.keys()
    for name, tensor in handmade.tensors.items():
        assert whole(entries[name]).tobytes() == tensor.tobytes()
    table, expected = entries["embed.weight"], handmade.tensors["embed.weight"]
    assert np.array_equal(table.rows(64, 5, 9), expected[5:9])
    assert np.array_equal(table.rows(48, 5, 9, transposed=True), expected.T[5:9])
    assert np.array_equal(table.rows(48, 0, 48, transposed=True), expected.T)


def file_of(header, size=8):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + bytes(size)


def tensor(shape=(2,), offsets=(0, 8)):
    return {"dtype": "F32", "shape": shape, "data_offsets": offsets}


DAMAGED = {
    "empty": b"",
    "lfs-pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "web-page": b"<!DOCTYPE html><title>Not found</title>",
    "cut-in-header": file_of({"a": tensor()})[:20],
    "cut-in-data": file_of({"a": tensor()}, size=7),
    "extra-bytes": file_of({"a": tensor()}, size=9),
    "not-json": file_of("{'a': 1}"),
    "deep-json": file_of("[" * 100_000),
    "name-twice": file_of('{"a": 1, "a": 2}'),
    "negative-shape": file_of({"a": tensor(shape=(-2, -1))}),
    "shape-and-size-differ": file_of({"a": tensor(shape=(3,))}),
    "overlap": file_of({"a": tensor(), "b": tensor(offsets=(4, 12))}, size=12),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file(handmade, refused, name):
    handmade.file.write_bytes(DAMAGED[name])
    with refused():
        read_entries(handmade.folder)


@given(at=st.integers(0, 60), byte=st.integers(0, 255))
def test_any_changed_byte_gives_tensors_or_a_diagnostic(tmp_path_factory, at, byte):
    folder = tmp_path_factory.getbasetemp() / "changed-byte"
    folder.mkdir(exist_ok=True)
    data = bytearray(file_of({"a": tensor()}))
    data[at] = byte
    (folder / "model.safetensors").write_bytes(data)
    try:
        entries = read_entries(folder)
    except AttncError:
        return
    assert [entry.end for entry in entries.values()] == [len(data)]


def test_a_file_that_shrinks_while_it_is_read(handmade, refused):
    entry = read_entries(handmade.folder)["embed.weight"]
    handmade.file.write_bytes(b"")
    with refused():
        whole(entry)


def test_a_missing_shard(handmade, refused):
    handmade.shard()
    (handmade.folder / "part-1.safetensors").unlink()
    with refused():
        read_entries(handmade.folder)


@pytest.mark.parametrize(
    "name",
    ["../x.safetensors", "/x.safetensors", "..\\x.safetensors", "c:x.safetensors", "x.bin", 7],
    ids=["parent", "root", "backslash", "drive", "pickle", "number"],
)
def test_a_shard_outside_the_folder(handmade, refused, name):
    (handmade.root / "x.safetensors").write_bytes(handmade.file.read_bytes())
    handmade.json(INDEX, weight_map=dict.fromkeys(handmade.shard(), name))
    with refused():
        read_entries(handmade.folder)


def test_an_index_that_misplaces_a_tensor(handmade, refused):
    handmade.json(INDEX, weight_map=handmade.shard() | {"embed.weight": "part-1.safetensors"})
    with refused():
        read_entries(handmade.folder)


def test_a_tensor_in_two_shards(handmade, refused):
    everything = handmade.file.read_bytes()
    handmade.shard()
    (handmade.folder / "part-1.safetensors").write_bytes(everything)
    with refused():
        read_entries(handmade.folder)


@pytest.mark.parametrize("text", ['{"weight_map": {"a"', "{}"], ids=["broken", "empty"])
def test_a_bad_index(handmade, refused, text):
    handmade.shard()
    (handmade.folder / INDEX).write_text(text)
    with refused():
        read_entries(handmade.folder)


def test_shards_without_an_index(handmade, refused):
    handmade.shard()
    (handmade.folder / INDEX).unlink()
    with refused():
        read_entries(handmade.folder)


@pytest.mark.parametrize("holds", ["nothing", "pickle", "broken-link"])
def test_no_safetensors(handmade, refused, holds):
    handmade.file.unlink()
    if holds == "pickle":
        (handmade.folder / "pytorch_model.bin").write_bytes(pickle.dumps(handmade.tensors))
    if holds == "broken-link":
        handmade.file.symlink_to("../blobs/gone")
    with refused():
        read_entries(handmade.folder)
