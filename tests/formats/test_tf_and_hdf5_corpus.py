"""Reference TensorFlow, HDF5 and Keras files give their hashes, before and after a save."""

import os

import pytest

import graftd
from support import corpus

CHECKPOINTS = corpus.healthy("tf_checkpoint_v2", "tf_checkpoint_v1")
OTHERS = corpus.healthy("saved_model", "hdf5", "keras_zip")


@pytest.mark.parametrize("name", CHECKPOINTS + OTHERS)
def test_hashes_match_before_and_after_a_save(opened, name):
    checkpoint = opened(corpus.path(name))
    assert corpus.digests(checkpoint.hash()) == corpus.expected_digests(name)
    checkpoint.save(os.path.basename(name))
    assert checkpoint.file.startswith(os.getcwd())
    assert corpus.digests(checkpoint.hash()) == corpus.expected_digests(name)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_folder_and_each_file_open_one_session(opened, name):
    prefix = corpus.path(name)
    spellings = [prefix, prefix.parent, *prefix.parent.glob(prefix.name + "*")]
    assert len({opened(spelling).session for spelling in spellings}) == 1


@pytest.mark.parametrize(
    "name", ["tf_flipped_byte/model.ckpt-3", "tf_index_only/model.ckpt-3", "truncated.h5"]
)
def test_a_broken_file_has_its_cause_named(opened, name):
    path = corpus.path(f"generated/broken/{name}")
    with pytest.raises(
        graftd.FormatError, match=corpus.ENTRIES[f"generated/broken/{name}"]["error"]
    ):
        opened(path).hash()
