"""A resumed loop gets exactly the remaining batches, or says why it cannot."""

import contextlib
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from flytekitplugins.pytorch.checkpoint import Checkpoints

pytestmark = pytest.mark.filterwarnings("ignore")
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


class Interruption(Exception):
    pass


def read_batches(directory, make_loader, interrupted_step=None, max_steps=None, body=lambda loader: None, **options):
    """Return the batches of two epochs. Each call has new objects, like a new process."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    loader, batches = make_loader(), []
    with (
        contextlib.suppress(Interruption),
        Checkpoints(torch.nn.Identity(), folder=directory, **options) as checkpoints,
    ):
        for step, batch in checkpoints.steps(loader, 2, (interrupted_step or 10**6) - 1, max_steps=max_steps):
            if step == interrupted_step:
                checkpoints.wait()
                raise Interruption
            batches.append(batch.tolist())
            body(loader)
    return batches


def read_with_interruption(directory, make_loader, step, **options):
    return read_batches(directory, make_loader, step, **options) + read_batches(directory, make_loader, **options)


class Sampler(data.Sampler):
    def __init__(self, get_indexes, length=12):
        self.get_indexes, self.length = get_indexes, length

    def __len__(self):
        return self.length

    def __iter__(self):
        yield from self.get_indexes()


class Stream(data.IterableDataset):
    def __init__(self, get_items):
        self.get_items = get_items

    def __iter__(self):
        return iter(self.get_items())


class Noise(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        assert type(data.get_worker_info().dataset) is Noise
        return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item(), MODULE_GENERATOR.random()])


MODULE_GENERATOR = np.random.default_rng(0)


def shuffle_unpredictably(count=12):
    return random.SystemRandom().sample(range(count), count)


@pytest.fixture(params=["small", "large"])
def epoch_size(request, set_constant):
    if request.param == "large":
        set_constant("loaders.indexed.MAX_ALWAYS_STORED_INDEXES", 5)


@pytest.mark.usefixtures("epoch_size")
@pytest.mark.parametrize("workers", [{}, WORKERS], ids=["no workers", "workers"])
def test_sampler_that_cannot_be_replayed_resumes_from_its_stored_indexes(tmp_path, workers):
    def make_loader():
        return data.DataLoader(range(12), 2, sampler=Sampler(shuffle_unpredictably), **workers)

    batches = read_batches(tmp_path, make_loader, 3) + read_with_interruption(tmp_path, make_loader, 5)
    assert [sorted(itertools.chain(*epoch)) for epoch in (batches[:6], batches[6:])] == [list(range(12))] * 2


def make_closure_sampler():
    generator = np.random.default_rng(0)
    return Sampler(lambda: generator.permutation(12).tolist())


def make_iterator_sampler():
    seeds = itertools.count()
    return Sampler(lambda: random.Random(next(seeds)).sample(range(12), 12))


class PairDataset(data.Dataset):
    def __getitem__(self, index):
        return index[0] * 100 + len(index[1])


class FirstUseCollator:
    generator = None

    def __call__(self, samples):
        self.generator = self.generator or np.random.default_rng(0)
        return torch.tensor(samples) + self.generator.random()


class RepeatingLoader(data.DataLoader):
    """It keeps one iterator for all epochs, as timm's and YOLO's loaders do."""

    def __init__(self):
        super().__init__(range(12), 2, sampler=Sampler(lambda: itertools.cycle(range(11))))
        self.iterator = super().__iter__()

    def __iter__(self):
        return itertools.islice(self.iterator, 6)


def shuffle_lazily():
    return (random.random() + np.random.rand() + torch.rand(()).item() for _ in range(12))


LOADERS = {
    "generator in a closure": lambda: data.DataLoader(range(12), 2, sampler=make_closure_sampler()),
    "iterator in a closure": lambda: data.DataLoader(range(12), 2, sampler=make_iterator_sampler()),
    "indexes that are tuples": lambda: data.DataLoader(
        PairDataset(), 2, sampler=Sampler(lambda: [(random.randrange(9), "ab")] * 12)
    ),
    "no batches": lambda: data.DataLoader(torch.arange(6), None, shuffle=True),
    "collator": lambda: data.DataLoader(range(12), 2, collate_fn=FirstUseCollator()),
    "augmentation in workers": lambda: data.DataLoader(Noise(), 2, in_order=False, **WORKERS),
    "stream": lambda: data.DataLoader(Stream(shuffle_lazily), 2),
    "persistent stream": lambda: data.DataLoader(Stream(shuffle_lazily), 4, persistent_workers=True, **WORKERS),
}


@pytest.mark.usefixtures("epoch_size")
@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("step", [4, 9])
def test_resumed_batches_equal_uninterrupted_ones(tmp_path, kind, step):
    options = {"body": lambda _: (random.random(), np.random.rand(), torch.rand(3))}
    expected = read_batches(tmp_path / "baseline", LOADERS[kind], **options)
    assert read_with_interruption(tmp_path / "resumed", LOADERS[kind], step, **options) == expected


def test_loader_with_its_own_iterator_is_replayed_like_a_stream(tmp_path):
    assert read_with_interruption(tmp_path / "resumed", RepeatingLoader, 4) == read_batches(
        tmp_path / "baseline", RepeatingLoader
    )


def test_workers_get_new_random_numbers_for_each_batch_and_epoch(tmp_path):
    numbers = np.array(read_batches(tmp_path, lambda: data.DataLoader(Noise(), 2, persistent_workers=True, **WORKERS)))
    assert len(np.unique(numbers)) == numbers.size == 2 * 12 * 4


def test_stream_gets_the_numbers_of_a_plain_loop_and_the_body_gets_others(tmp_path):
    def make_loader():
        return data.DataLoader(Stream(lambda: (random.random() for _ in range(12))), 1)

    body_numbers = []
    stream_numbers = np.ravel(read_batches(tmp_path, make_loader, body=lambda _: body_numbers.append(random.random())))
    plain = random.Random(0)
    assert stream_numbers[:12].tolist() == [plain.random() for _ in range(12)]
    assert len({*stream_numbers, *body_numbers}) == 2 * 24 - 2  # A shared generator is found at the second batch.


@pytest.mark.parametrize("has_length", [False, True])
def test_endless_sampler_resumes(tmp_path, set_constant, has_length):
    set_constant("loaders.indexed.MAX_ALWAYS_STORED_INDEXES", 5)

    def make_loader():
        generator = random.Random(0)
        indexes = iter(lambda: generator.randrange(12), None)
        return data.DataLoader(
            range(12),
            2,
            sampler=Sampler(lambda: (generator.randrange(12) for _ in indexes), 10**12 if has_length else None),
        )

    expected = read_batches(tmp_path / "baseline", make_loader, max_steps=12)
    assert read_with_interruption(tmp_path / "resumed", make_loader, 7, max_steps=12) == expected


@pytest.mark.parametrize("count", [300_000, pytest.param(10_000_000, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("sampler_kind", ["torch", "custom"])
def test_order_of_a_large_epoch_is_small(tmp_path, sampler_kind, count):
    def make_loader():
        generator = np.random.default_rng(0)
        custom_sampler = Sampler(lambda: generator.permutation(count).tolist(), count)
        return data.DataLoader(
            range(count), 64, sampler=custom_sampler if sampler_kind == "custom" else data.RandomSampler(range(count))
        )

    expected = read_batches(tmp_path / "baseline", make_loader, max_steps=4)
    assert read_with_interruption(tmp_path / "resumed", make_loader, 3, max_steps=4) == expected
    assert max(path.stat().st_size for path in tmp_path.rglob("rank-0.bin")) < 100_000


class AdaptiveSampler(data.Sampler):
    def __init__(self):
        self.next_index = 0

    def __len__(self):
        return 3

    def __iter__(self):
        for _ in range(3):
            yield self.next_index


def test_sampler_that_reacts_to_the_training_needs_an_explicit_argument(tmp_path):
    def advance(loader):
        loader.sampler.next_index += 1

    options = {"make_loader": lambda: data.DataLoader(range(9), sampler=AdaptiveSampler()), "body": advance}
    with pytest.raises(ValueError, match="AdaptiveSampler.next_index has changed during the epoch.*data_order"):
        read_batches(tmp_path, **options)
    assert read_batches(tmp_path, **options, accept_changes="data_order") == [[index] for index in range(6)]


def test_stream_that_replays_differently_is_rejected_unless_its_order_does_not_matter(tmp_path):
    def make_loader():
        return data.DataLoader(Stream(lambda: shuffle_unpredictably(120)), 20)

    read_batches(tmp_path, make_loader, 4)
    with pytest.raises(ValueError, match=r'first 3 batches of epoch 0 differ.*Seed the stream.*\["data_order"\]'):
        read_batches(tmp_path, make_loader)
    assert len(read_batches(tmp_path, make_loader, accept_changes=["data_order"])) == 9


class FileDataset(data.Dataset):
    def __init__(self, paths):
        self.paths, self.read_count = paths, 0

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.read_count += 1
        return int(self.paths[index].rpartition("/")[2])


def select_rows():
    return shuffle_unpredictably(1000)[:12]


UNSEEDED_SPLITS = {
    "random_split": lambda: data.DataLoader(
        data.random_split(
            range(1000), [12, 988], torch.Generator().manual_seed(select_rows()[0] * 10**6 + select_rows()[0])
        )[0],
        2,
    ),
    "tensor": lambda: data.DataLoader(torch.tensor(select_rows()), 2),
    "sampler": lambda: data.DataLoader(
        range(1000), 2, sampler=data.SubsetRandomSampler([index * 999_983 % 1000 for index in select_rows()])
    ),
    "files": lambda: data.DataLoader(data.ConcatDataset([FileDataset([f"/data/{row}" for row in select_rows()])]), 2),
}


@pytest.mark.parametrize("kind", UNSEEDED_SPLITS)
def test_unseeded_split_is_rejected_unless_it_is_accepted(tmp_path, kind):
    read_batches(tmp_path, UNSEEDED_SPLITS[kind], 4)
    with pytest.raises(ValueError, match=r"`random_split`.*seeded generator.*accept_changes=\['dataset'\]"):
        read_batches(tmp_path, UNSEEDED_SPLITS[kind])
    assert len(read_batches(tmp_path, UNSEEDED_SPLITS[kind], accept_changes=["dataset"])) == 9


def test_dataset_in_another_download_directory_is_the_same_and_no_skipped_sample_is_read(tmp_path):
    datasets = [FileDataset([f"/download-{number}/{row}" for row in range(12)]) for number in range(2)]
    read_batches(tmp_path, lambda: data.DataLoader(datasets[0], 2), 4)
    assert read_batches(tmp_path, lambda: data.DataLoader(datasets[1], 2))[0] == [6, 7]
    assert datasets[1].read_count == 18
