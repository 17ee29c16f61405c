"""The reconstruction head: training, the forward kernel, storage and the learner's schedule."""

import numpy as np
import pytest

from stream.batches.training import TrainingRows
from stream.config import Config
from stream.jit import kernel
from stream.models.reconstruction import inference
from stream.models.reconstruction.head import ReconstructionHead, hash_names
from stream.models.reconstruction.learner import HeadLearner
from stream.models.reconstruction.training import train_head
from stream.models.version import ModelVersion

reconstruct_row = kernel(inference.reconstruct_row.py_func)


def reconstruct_rows(head, device, values):
    entry = int(head.find_device_indices(hash_names([device]))[0])
    centers, scales, buffers = (
        head.arrays.centers[entry],
        head.arrays.scales[entry],
        head.create_buffers(),
    )
    outputs = []
    for row in values:
        buffers.inputs[:] = 2 * np.arcsinh((row - centers) / np.where(scales, scales, 1) / 2)
        reconstruct_row(head.arrays, entry, buffers)
        outputs.append(centers + scales * 2 * np.sinh(buffers.outputs / 2))
    return np.array(outputs)


def make_rows(row_count, device_count=1, channel_count=2, seed=0):
    values = np.random.default_rng(seed).standard_normal((row_count, channel_count))
    devices = np.array([f"d{index % device_count}" for index in range(row_count)], object)
    return TrainingRows(devices, np.arange(row_count), values, np.ones(row_count, bool))


def make_learner(channels=("a", "b")):
    settings = {"step": "1m", "channels": list(channels), "learning": {"effort": 0.1}}
    return HeadLearner(Config.from_settings(settings), None)


def test_head_learns_each_devices_relation_despite_gaps_and_an_absent_channel():
    rng = np.random.default_rng(0)
    load = rng.uniform(-1, 1, 800)
    sign = np.repeat([1, -1], 400)
    values = np.stack([load, 1e6 + sign * 50 * load**2, np.full(800, np.nan)], axis=1)
    gapped = np.where(rng.random(values.shape) < 0.1, np.nan, values)
    head = train_head(gapped, np.repeat(hash_names(["up", "down"]), 400), 800, seed=0)
    for device, rows in (("up", values[:100]), ("down", values[-100:])):
        faulty = rows + np.array([0, 500, 0])
        assert np.abs(reconstruct_rows(head, device, faulty)[:, 1] - rows[:, 1]).mean() < 2.5


def test_head_is_stored_in_the_model_version(small_model):
    head = small_model.reconstruction_head
    restored = ModelVersion.from_bytes(small_model.to_bytes()).reconstruction_head
    assert restored.content_hash == head.content_hash != 0
    np.testing.assert_array_equal(restored.device_hashes, head.device_hashes)


def test_non_finite_parameter_is_refused(small_model):
    arrays = small_model.reconstruction_head.to_arrays()
    arrays["reconstruction_head.hidden_bias"] = arrays["reconstruction_head.hidden_bias"] * np.nan
    with pytest.raises(ValueError, match="non-finite"):
        ReconstructionHead.from_arrays(arrays, 3)


def test_head_is_retrained_as_rows_accumulate_and_across_a_restart():
    learner, was_trained = make_learner(), []
    for seed, row_count in enumerate([150, 150, 900, 100]):
        learner.add_rows(make_rows(row_count, seed=seed))
        was_trained.append(learner.train_if_due())
        restarted = make_learner()
        restarted.head = learner.head
        restarted.restore_arrays(learner.export_arrays())
        learner = restarted
    assert was_trained == [False, True, False, True] and learner.head.row_count == 1300


def test_sample_is_bounded_for_many_devices_and_channels():
    learner = make_learner(map(str, range(1000)))
    learner.add_rows(make_rows(3000, device_count=50, channel_count=1000))
    arrays = learner.export_arrays()
    assert arrays["head_sample.values"].size <= 2**20
    assert len(np.unique(arrays["head_sample.device_hashes"])) <= 32


def test_single_channel_has_no_head():
    learner = make_learner(["a"])
    learner.add_rows(make_rows(500, channel_count=1))
    assert not learner.train_if_due()
