import shutil
import threading
import traceback
from itertools import islice

import grain
import numpy as np
import pytest
import torch
from support.loading import assert_same_batches, numbered, row_ids, write_store
from torch.distributed import checkpoint
from torchdata.stateful_dataloader import StatefulDataLoader

import tokenmill
from tokenmill import Loader, Mixture, TokenmillError
from tokenmill.torch import TorchLoader

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes)")]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_goes_into_a_torch_dataloader_as_it_is(tmp_path, workers):
    batches = list(torch.utils.data.DataLoader(numbered(tmp_path, 50), 8, shuffle=True, num_workers=workers))
    assert batches[0].shape == (8, 4)
    assert sorted(torch.cat(batches)[:, 0].tolist()) == list(range(50))


def test_a_dataset_is_a_grain_source(tmp_path):
    batches = list(grain.MapDataset.source(numbered(tmp_path, 50)).shuffle(seed=0).batch(8).to_iter_dataset())
    assert sorted(np.concatenate(batches)[:, 0]) == list(range(50))


def test_a_grain_checkpoint_fits_moved_data_and_no_other(tmp_path):
    def iterate(dataset):
        sampler = grain.samplers.IndexSampler(50, grain.sharding.NoSharding(), shuffle=True, seed=0)
        operations = [grain.transforms.Batch(4)]
        return iter(grain.DataLoader(data_source=dataset, sampler=sampler, operations=operations))

    first = iterate(numbered(tmp_path / "here", 50))
    next(first)
    state, resumed = first.get_state(), iterate(numbered(tmp_path / "there", 50))
    resumed.set_state(state)
    assert np.array_equal(next(resumed), next(first))
    with pytest.raises(ValueError, match="DataSource"):
        iterate(numbered(tmp_path, 50, source=1)).set_state(state)


@pytest.mark.parametrize("prefetch", [0, 3])
def test_tensors_equal_the_arrays_and_suit_a_model(tmp_path, prefetch):
    documents = np.random.default_rng(0).integers(0, 50, (500, 300))
    dataset = tokenmill.open(write_store(tmp_path, documents), seq_len=1024)
    options = {"epochs": 1, "extras": ["position_ids", "cu_seqlens"]}
    batches = list(TorchLoader(Loader(dataset, 16, **options), prefetch=prefetch, pin_memory=True))
    assert_same_batches(batches, Loader(dataset, 16, **options))
    logits = torch.nn.Embedding(50, 50)(batches[-1]["input_ids"])
    assert torch.nn.functional.cross_entropy(logits.flatten(0, 1), batches[-1]["labels"].flatten()).isfinite()
    for batch in (batches[0], batches[-1]):  # the last one has fillers
        assert [tensor.dtype for tensor in batch.values()] == [torch.int64] * 3 + [torch.int32]
    assert next(iter(TorchLoader(Loader(dataset, 16), device="meta", prefetch=prefetch)))["labels"].is_meta


def test_the_state_counts_delivered_batches_and_not_those_read_ahead(tmp_path):
    dataset = numbered(tmp_path, 50)
    expected, loader = row_ids(islice(Loader(dataset, 4), 9)), TorchLoader(Loader(dataset, 4), prefetch=5)
    batches = iter(loader)
    assert row_ids(islice(batches, 2)) == expected[:8]
    state = loader.state_dict()
    assert row_ids(islice(batches, 3)) == expected[8:20]
    loader.load_state_dict(state)
    assert row_ids(islice(batches, 7)) == expected[8:]
    batches.close()
    for thread in threading.enumerate():
        if thread.name.startswith("tokenmill_"):
            thread.join(10)
            assert not thread.is_alive()


def test_a_fault_in_the_background_reaches_the_loop(tmp_path):
    loader = TorchLoader(Loader(numbered(tmp_path / "data", 50), 4))
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(TokenmillError, match=r"train\.bin"):
        next(iter(loader))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_keeps_the_history_of_a_run(tmp_path):
    old, new = numbered(tmp_path, 50), numbered(tmp_path, 40, source=1)
    mixture = Mixture({"old": (old, 1), "new": (new, 2)})
    first, second = Loader(old, 4), Loader(mixture, 3)
    list(islice(first, 5))
    second.load_state_dict(first.state_dict())
    list(islice(second, 5))
    checkpoint.save({"loader": second}, checkpoint_id=tmp_path / "saved", no_dist=True)
    third = Loader(mixture, 3)
    checkpoint.load({"loader": third}, checkpoint_id=tmp_path / "saved", no_dist=True)
    assert third.state_dict() == second.state_dict()
    assert_same_batches(islice(third, 5), islice(second, 5))


def stateful(dataset, workers, state=None, batch_size=4):
    inner = TorchLoader(Loader(dataset, batch_size, epochs=1))
    loader = StatefulDataLoader(inner, batch_size=None, num_workers=workers)
    loader.load_state_dict(state or {})
    return loader


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [3, 12])
def test_a_stateful_dataloader_resumes_in_the_same_order(tmp_path, workers, stop):
    dataset = numbered(tmp_path, 50)
    expected, first = row_ids(Loader(dataset, 4, epochs=1)), stateful(dataset, workers)
    rows = row_ids(islice(first, stop))
    second = stateful(dataset, workers, first.state_dict())
    assert rows + row_ids(second) == expected == row_ids(second)


def test_a_state_of_several_workers_refuses_another_batch_size(tmp_path):
    dataset = numbered(tmp_path, 50)
    first = stateful(dataset, 2)
    next(iter(first))
    with pytest.raises(TokenmillError, match="num_workers=0") as caught:
        next(iter(stateful(dataset, 2, first.state_dict(), batch_size=5)))
    # Stops the workers now. Left to the garbage collector, each would hold up a later test for five seconds.
    traceback.clear_frames(caught.tb)
    del first
