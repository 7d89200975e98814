import json

import pytest


@pytest.fixture
def known_peak(monkeypatch):
    monkeypatch.setattr("kh_jax.training.throughput.peak_flops", lambda dtype: 1e12)


def test_benchmark_reports_real_batches(kh, tiny, corpus, known_peak):
    (summary,) = kh("benchmark", "models/key", *tiny, "--data", corpus, "--seconds", 0, "--json").rows
    assert 0 < summary["padding_share"] < 1 and summary["shapes"] == 1 and summary["peak_memory_bytes"] > 1e8
    assert summary["mfu"] == pytest.approx(summary["model_flops_per_second"] / 1e12)
    (full,) = kh("benchmark", "models/base", *tiny, "--target", 8, "--seconds", 0, "--json").rows
    assert full["padding_share"] == 0
    assert full["tokens_per_second"] == pytest.approx(48 * full["examples_per_second"])


def test_train_logs_its_throughput_and_writes_a_trace(kh, tiny, corpus, tmp_path):
    result = kh(
        "train", "models/base", *tiny, "--data", corpus, "--out", tmp_path, "--steps", 7, "--profile", 2
    )
    assert "real tokens/s" in result.err and "input wait" in result.err
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert 0 < last["padding_share"] < 1 and last["compile_seconds"] > 0
    assert "mfu" not in last and "MFU" not in result.err  # A CPU's peak is not known.
    assert len(list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))) == 1
