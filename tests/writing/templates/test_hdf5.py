"""HDF5 and Keras templates. h5py and zipfile read the output."""

import io
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import ptfile

OLD, NEW = np.random.default_rng(0).standard_normal((2, 5, 7), "f4")


def write(file, values, libver=None, userblock_size=None, **storage):
    with h5py.File(file, "w", libver=libver, userblock_size=userblock_size) as written:
        written.attrs["note"] = "kept"
        written.create_dataset("dense/kernel", data=values, track_times=False, **storage)
    return file


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"dtype": ">f4"},
        {"dtype": "f2", "userblock_size": 512},
        {"chunks": (2, 3)},
        {"chunks": (5, 7), "libver": "latest"},
        {"chunks": (4, 9), "maxshape": (None, None), "dtype": ">f8", "userblock_size": 512},
    ],
    ids=str,
)
def test_the_output_is_the_file_that_h5py_writes_of_the_new_values(storage):
    ptfile.convert({"dense.kernel": NEW}, "new.h5", like=write("old.h5", OLD, **storage))
    assert Path("new.h5").read_bytes() == Path(write("expected.h5", NEW, **storage)).read_bytes()


@pytest.mark.parametrize("way", ["compression", "fletcher32", "shuffle", "compact"])
def test_a_dataset_that_is_not_stored_plainly_is_refused_by_name_unless_it_is_unchanged(way):
    plan = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plan.set_layout(h5py.h5d.COMPACT)
    write("old.h5", OLD, **({"dcpl": plan} if way == "compact" else {way: True}))
    with pytest.raises(ptfile.Error, match=r"'dense\.kernel'.* cannot be replaced.* h5repack"):
        ptfile.convert({"dense.kernel": NEW}, "new.h5", like="old.h5")
    ptfile.convert({"dense.kernel": OLD}, "new.h5", like="old.h5")
    assert Path("new.h5").read_bytes() == Path("old.h5").read_bytes()


def test_an_attribute_that_hashes_the_old_weights_is_refused():
    with h5py.File(write("old.h5", OLD), "a") as file:
        file.attrs["weights_sha256"] = "0" * 64
    with pytest.raises(ptfile.Error, match="weights_sha256"):
        ptfile.convert({"dense.kernel": NEW}, "new.h5", like="old.h5")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("storage", [{}, {"chunks": (2, 3)}], ids=str)
def test_a_keras_zip_has_its_other_members_and_right_checksums(method, storage):
    def list_members(values):
        weights = write(io.BytesIO(), values, **storage).getvalue()
        return {"metadata.json": b"{}", "config.json": b'{"a": 1}', "model.weights.h5": weights}

    with zipfile.ZipFile("old.keras", "w", method) as archive:
        for name, data in list_members(OLD).items():
            archive.writestr(name, data)
    ptfile.convert({"dense.kernel": NEW}, "new.keras", like="old.keras")
    with zipfile.ZipFile("new.keras") as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == list_members(NEW)


def write_unpacked(folder, values, vocabulary="a"):
    Path(folder, "assets").mkdir(parents=True)
    files = {"config.json": "{}", "metadata.json": "{}", "assets/vocabulary.txt": vocabulary}
    for name, text in files.items():
        Path(folder, name).write_text(text)
    write(f"{folder}/model.weights.h5", values)
    return folder


def read_files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def test_an_unpacked_keras_model_keeps_its_assets_which_must_be_the_sources():
    ptfile.convert(write_unpacked("tuned", NEW), "new/", like=write_unpacked("old", OLD))
    assert read_files("new") == read_files("tuned")
    with pytest.raises(ptfile.Error, match=r"differ in .*vocabulary\.txt"):
        ptfile.convert(write_unpacked("other", NEW, vocabulary="b"), "mixed/", like="old")


@pytest.mark.parametrize("template", ["old", "old/model.weights.json"])
def test_keras_shards_are_refused_with_the_way_on(template):
    Path("old").mkdir()
    write("old/model_00000.weights.h5", OLD)
    Path("old/model.weights.json").write_text(
        '{"weight_map": {"/dense": ["model_00000.weights.h5"]}}'
    )
    with pytest.raises(ptfile.Error, match="without max_shard_size"):
        ptfile.convert(
            {"dense.kernel": NEW}, "new/" if template == "old" else "new.json", like=template
        )
