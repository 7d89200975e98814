from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kh_jax.config.gin_files import load_config
from kh_jax.data import sampler
from kh_jax.data.batches import Batches, ValidationBatches
from kh_jax.errors import UserError
from tests.data.cached import cached_split


def examples(folder, count, first=0, rate=1.0, keyphrases=(7, -1, 8, 9), **options):
    """Each example is known by its first id."""
    random = np.random.default_rng(first)
    rows = (
        {
            "inputs": [first + n] * random.integers(3, 200),
            "keyphrases": keyphrases,
            "targets": [1] * random.integers(2, 20),
        }
        for n in range(count)
    )
    return cached_split(folder, rows, rate, **options)


def config(*bindings):
    return load_config(["models/key"], ["Training.batch_size=8", *bindings])


@pytest.mark.parametrize("count", [3, 8, 403])
def test_each_epoch_shows_each_example_once_and_whole(tmp_path, count):
    task = examples(tmp_path / "a", count)
    batches, steps = Batches([task], config()), -(-count // 8)
    for epoch in range(2):
        rows = [
            row
            for step in range(steps)
            for row in batches.batch(epoch * steps + step)["inputs"]
            if row[0] >= 0
        ]
        assert sorted((row[0], (row >= 0).sum()) for row in rows) == list(
            enumerate(task.load_first(None).lengths[:, 1])
        )


def test_a_batch_depends_only_on_seed_and_step_and_hosts_share_it(tmp_path):
    tasks = [examples(tmp_path / "a", 100)]
    walked = Batches(tasks, config())
    whole = [walked.batch(step) for step in range(40)][-1]
    for rows in (np.arange(4), np.arange(4, 8)):
        for name, part in Batches(tasks, config()).batch(39, lambda _, rows=rows: rows).items():
            np.testing.assert_array_equal(part, whole[name][rows])
    assert set(Batches(tasks, config("Training.seed=1")).batch(39)["inputs"][:, 0]) != set(
        whole["inputs"][:, 0]
    )


def test_buckets_save_padding_with_few_shapes(tmp_path):
    tasks = [examples(tmp_path / "a", 800)]

    def measure(shapes):
        batches = list(map(Batches(tasks, config(f"Training.length_buckets={shapes}")).batch, range(100)))
        assert len({(b["inputs"].shape, b["targets"].shape) for b in batches}) <= shapes
        return np.concatenate([batch["inputs"].ravel() < 0 for batch in batches]).mean()

    assert measure(4) < 0.25 < 0.45 < measure(1)


def test_the_keyphrase_is_the_first_or_is_drawn_from_all(tmp_path):
    tasks = [examples(tmp_path / "a", 16)]
    assert set(Batches(tasks, config("Training.keyphrase_choice='random'")).batch(0)["keyphrases"][:, 0]) == {
        7,
        8,
    }
    assert set(Batches(tasks, config()).batch(0)["keyphrases"][:, 0]) == {7}
    with pytest.raises(UserError, match="--keyphrases headline"):
        Batches([examples(tmp_path / "b", 4, keyphrases=())], config())


def test_a_mixture_keeps_its_rates_and_goes_evenly_through_each_task(tmp_path):
    batches = Batches([examples(tmp_path / "a", 80, rate=3), examples(tmp_path / "b", 16, 1000)], config())
    seen = Counter(int(id_) for step in range(1000) for id_ in batches.batch(step)["inputs"][:, 0])
    assert {seen[n] for n in range(80)} == {75} and {seen[1000 + n] for n in range(16)} == {125}


def test_a_small_rate_is_kept(tmp_path):
    batches = Batches([examples(tmp_path / "a", 8, rate=9999), examples(tmp_path / "b", 8, 1000)], config())
    assert sum(batches.batch(step, lambda _: slice(1))["inputs"][0, 0] >= 1000 for step in range(10_000)) == 1


def test_validation_counts_each_example_once_across_hosts(tmp_path):
    validation = ValidationBatches([examples(tmp_path / "a", 11)], config())
    ids = [
        id_
        for rows in (np.arange(4), np.arange(4, 8))
        for batch in validation.batches(rows)
        for id_ in batch["inputs"][:, 0]
    ]
    assert sorted(id_ for id_ in ids if id_ >= 0) == list(range(11))


def test_batches_counted_in_tokens_keep_the_budget_and_show_each_example_once(tmp_path):
    batches = Batches(
        [examples(tmp_path / "a", 400)], config("Training.batch_tokens=1000", "Training.row_multiple=2")
    )
    epoch = [batches.batch(step)["inputs"] for step in range(batches.epoch_steps)]
    assert sorted(row[0] for inputs in epoch for row in inputs if row[0] >= 0) == list(range(400))
    assert len({len(inputs) for inputs in epoch}) > 2
    for rows, length in {inputs.shape for inputs in epoch}:
        assert rows % 2 == 0 and rows * length <= 1000 < (rows + 2) * length
    assert {each["inputs"] for each in batches.array_shapes(range(len(epoch)))} == {x.shape for x in epoch}


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.integers(1, 60),
    st.integers(1, 9),
    st.integers(1, 6),
    st.none() | st.integers(1, 900),
    st.integers(0, 99),
    st.sampled_from([1, 7, 100]),
)
def test_any_batching_loses_nothing_and_keeps_to_its_shapes(
    tmp_path_factory, count, rows, shapes, tokens, seed, per_shard
):
    task = examples(tmp_path_factory.mktemp("batches") / "a", count, first=seed, per_shard=per_shard)
    chosen = {
        "batch_size": rows,
        "row_multiple": rows,
        "length_buckets": shapes,
        "batch_tokens": tokens,
        "seed": seed,
    }
    batches = Batches([task], config(*(f"Training.{name}={value}" for name, value in chosen.items())))
    epoch = [batches.batch(step) for step in range(batches.epoch_steps, 2 * batches.epoch_steps)]
    seen = [
        (source[0] - seed, (source >= 0).sum(), (target >= 0).sum())
        for batch in epoch
        for source, target in zip(batch["inputs"], batch["targets"], strict=True)
        if source[0] >= 0
    ]
    assert sorted(seen) == [
        (n, source, target) for n, (_, source, _, target) in enumerate(task.load_first(None).lengths)
    ]
    assert len({(b["inputs"].shape, b["targets"].shape) for b in epoch}) <= shapes
    assert all(len(batch["inputs"]) % rows == 0 for batch in epoch)


def test_a_batch_needs_only_its_window_and_epochs_take_the_windows_in_new_orders(tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "SHARDS_PER_WINDOW", 2)
    monkeypatch.setattr(sampler._TaskOrder, "_prefetch", lambda *_: None)
    fetched = set()
    task = examples(tmp_path, 800, per_shard=8, fetch=lambda name: fetched.add(name) or tmp_path / name)
    resumed = Batches([task], config()).batch(257)
    assert len(fetched) <= 2 + 4  # The window, and the shards from which the shapes are chosen.
    batches = Batches([task], config())
    epochs = np.array([batches.batch(step)["inputs"][:, 0] for step in range(300)]).reshape(3, 100, 8)
    np.testing.assert_equal(resumed, batches.batch(257))
    assert all(sorted(epoch.ravel()) == list(range(800)) for epoch in epochs)
    assert len({tuple(np.unique(epoch[:4] // 8)) for epoch in epochs}) == 3
    assert np.mean([len(set(rows // 8)) > 1 for rows in epochs[0]]) > 0.9
