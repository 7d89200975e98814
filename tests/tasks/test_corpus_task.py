import pytest

from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.config.sections import Features
from kh_jax.corpus.store import Corpus
from kh_jax.data.examples import TrainingFeaturizer
from kh_jax.tasks.corpus_task import add_corpus_task


@pytest.mark.parametrize(("target", "metric"), [("headline", "rouge2@1"), ("keyphrase", "em@1")])
def test_the_task_gives_tokens_and_scores_its_own_targets_in_full(corpus, tiny_t5, target, metric):
    featurizer = TrainingFeaturizer(Features(target=target), read_tokenizer(tiny_t5))
    task = add_corpus_task("toy", Corpus.open(corpus), featurizer)
    examples = list(task.get_dataset(None, "test", shuffle=False).as_numpy_iterator())
    texts = [task.output_features["targets"].vocabulary.decode(example["targets"]) for example in examples]
    assert texts == [record.headline for record in Corpus.open(corpus).records("test")]

    targets = [
        task.postprocess_fn(text, example=e, is_target=True) for text, e in zip(texts, examples, strict=True)
    ]
    (score,) = task.predict_metric_fns
    assert score(targets, texts)[metric] == 100
    assert score(targets, ["nothing alike"] * len(texts))[metric] == 0
