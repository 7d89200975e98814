"""Exposes a prepared corpus as a seqio Task, so that a user's Mixture can include it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from kh_jax.corpus.store import LIST_FIELDS, TEXT_FIELDS, Corpus, from_fields, to_fields
from kh_jax.data.examples import TrainingFeaturizer
from kh_jax.data.shards import FEATURES, in_batches
from kh_jax.reading.record import Record
from kh_jax.tasks.metrics import metric_functions, postprocess, references_json
from kh_jax.tasks.vocabulary import TokenizerVocabulary


def corpus_source(corpus: Corpus) -> seqio.DataSource:
    """Returns a source of the corpus's stored records. seqio's TFDS source cannot read ArrayRecord files."""
    signature = {name: tf.TensorSpec((), tf.string) for name in TEXT_FIELDS}
    signature |= {name: tf.TensorSpec((None,), tf.string) for name in LIST_FIELDS}

    def read(split: str, shuffle_files: bool = False, seed: int | None = None) -> tf.data.Dataset:
        def rows() -> Iterator[dict[str, Any]]:
            for record in corpus.records(split):
                yield {name: np.array(value, object) for name, value in to_fields(record).items()}

        return tf.data.Dataset.from_generator(rows, output_signature=signature)

    return seqio.FunctionDataSource(read, splits=list(corpus.splits), num_input_examples=corpus.splits)


def add_corpus_task(name: str, corpus: Corpus, featurizer: TrainingFeaturizer) -> seqio.Task:
    """Registers the corpus as the Task `name`, replacing any Task of that name, and returns it.

    Each example's "scored_against" feature holds, as JSON, the reference texts that the metrics need.
    """

    def tokenize(dataset: tf.data.Dataset) -> tf.data.Dataset:
        def examples() -> Iterator[dict[str, Any]]:
            # The tokenizer is several times as fast on batches.
            for rows in in_batches(dataset.as_numpy_iterator()):
                for record, example in featurizer.records_with_examples(list(map(_record, rows)), Counter()):
                    yield {name: example[name] for name in FEATURES} | {
                        "scored_against": references_json(record)
                    }

        signature = {feature: tf.TensorSpec((None,), tf.int32) for feature in FEATURES}
        signature["scored_against"] = tf.TensorSpec((), tf.string)
        return tf.data.Dataset.from_generator(examples, output_signature=signature)

    feature = seqio.Feature(TokenizerVocabulary(featurizer.tokenizer), add_eos=False)
    seqio.TaskRegistry.remove(name)
    return seqio.TaskRegistry.add(
        name,
        source=corpus_source(corpus),
        preprocessors=[tokenize],
        # "keyphrases" is not declared, since seqio mixes only Tasks that declare the same features.
        output_features={"inputs": feature, "targets": feature},
        postprocess_fn=postprocess,
        metric_fns=metric_functions(featurizer.features, corpus),
    )


def _record(row: dict[str, Any]) -> Record:
    values: dict[str, Any] = {name: row[name].decode() for name in TEXT_FIELDS}
    values |= {name: tuple(item.decode() for item in row[name]) for name in LIST_FIELDS}
    return from_fields(values)
