"""A DataLoader gives what its Dataset does."""

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, Subset, TensorDataset

import quantmill
from quantmill.data.readers.objects import open_object
from quantmill.graph.interface import Interface, TensorSpec
from tests.support.models import model_from, normal, weight

W, X = weight(16, 4), normal(50, 16)
DATASET = TensorDataset(torch.from_numpy(X), torch.from_numpy((X @ W).argmax(1)))
INTERFACE = Interface((TensorSpec("x", "float32", ("N", 16)),), ())


class Stream(IterableDataset):
    def __iter__(self):
        return (DATASET[index] for index in range(len(DATASET)))


def as_map(items):
    return {"x": torch.stack([x for x, _ in items]), "labels": torch.stack([label for _, label in items])}


def digest(content):
    return open_object(content, INTERFACE, "data").digest


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(DATASET, batch_size=8, shuffle=True, drop_last=True),
        DataLoader(DATASET, batch_size=None),
        DataLoader(DATASET, batch_sampler=BatchSampler(RandomSampler(DATASET), 7, drop_last=False)),
        DataLoader(DATASET, batch_size=8, collate_fn=as_map),
        DataLoader(DATASET, batch_size=8, collate_fn=lambda items: tuple(zip(*items, strict=True))),
        DataLoader(Stream(), batch_size=8),
    ],
)
def test_a_loader_equals_its_dataset(loader):
    assert digest(loader) == digest(DATASET)


def test_only_the_samplers_samples_are_read():
    assert digest(DataLoader(DATASET, 2, sampler=[9, 3, 5])) == digest(Subset(DATASET, [3, 5, 9])) != digest(DATASET)


def test_a_batch_whose_first_axis_is_not_the_samples_stays_whole():
    by_position = DataLoader(DATASET, 8, collate_fn=lambda items: torch.stack([x for x, _ in items], 1))
    source = open_object(by_position, Interface((TensorSpec("x", "float32", (16, "N")),), ()), "data")
    np.testing.assert_array_equal(source.read(3).inputs["x"].ravel(), X[3])


def test_a_loaders_labels_give_a_score(tmp_path):
    model = model_from("g (float[N,16] x) => (float[N,4] y) { y = MatMul(x, w) }", w=W)
    result = quantmill.quantize(model, np.flip(X, 1), eval=DataLoader(DATASET, 16), output_dir=tmp_path)
    assert result.metrics["float_score"] == 100


@pytest.mark.parametrize("wrap", [lambda boxes: boxes, lambda boxes: {"boxes": boxes}])
def test_concatenated_targets_keep_the_axis_of_a_lone_box(wrap):
    boxes = [torch.ones(index % 3, 4) for index in range(len(X))]
    items = [(torch.from_numpy(x), wrap(target)) for x, target in zip(X, boxes, strict=True)]

    def collate(batch):
        targets = [target["boxes"] if isinstance(target, dict) else target for _, target in batch]
        return torch.stack([x for x, _ in batch]), wrap(torch.cat(targets))

    assert digest(DataLoader(items, 8, collate_fn=collate)) == digest(items)
