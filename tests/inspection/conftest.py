import functools
import shutil

import pytest
from support.inspection import LAYOUTS, build, conversations, texts


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The dataset of a layout, with two splits and several shards. Its source is in `../source`."""

    @functools.cache
    def dataset(layout):
        make = conversations if layout.endswith("chat") else texts
        splits = {"train": make(range(60)), "val": make(range(100, 112))}
        return build(tmp_path_factory.mktemp(layout), splits, shard_tokens=300, **LAYOUTS[layout])

    return dataset


@pytest.fixture
def copy_of(built, tmp_path):
    """Likewise, for a test that changes it."""
    return lambda layout: shutil.copytree(built(layout).parent, tmp_path / layout) / "data"
