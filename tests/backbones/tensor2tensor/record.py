"""Trains two tiny models with the real Tensor2Tensor, and records what it computes from them.

It needs Python 3.7 with tensor2tensor 1.15.7, tensorflow 1.15.5 and their requirements, and nothing of
kh_jax. Run it in this folder, once for each model:

    python record.py transformer_base
    python record.py transformer_base_v1

Each gets a training folder as `t2t-trainer` wrote it, with its vocabulary and without its graph. Beside the
checkpoint, expected.json holds the ids of some texts, logits, beams, and the losses of 20 further steps.
"""

import glob
import itertools
import json
import os
import random
import shutil
import sys
import tempfile

import numpy as np
import tensorflow as tf
from tensor2tensor.bin import t2t_trainer
from tensor2tensor.data_generators import problem, text_problems
from tensor2tensor.utils import hparams_lib, registry

STEPS, FURTHER_STEPS = 300, 20
SIZE = "hidden_size=16,filter_size=32,num_heads=2,batch_size=512,max_length=64,learning_rate_warmup_steps=200"
HPARAMS = {
    "transformer_base": SIZE + ",num_hidden_layers=2,learning_rate_constant=1.0",
    "transformer_base_v1": SIZE + ",num_hidden_layers=1,learning_rate=0.1",
}
TEXTS = [
    "Sørby's 4¼% rise, in 日本語 (and 🙂)",
    "snake_case \\u \\123; <EOS> <pad>_",
    " two  spaces,\ta tab\nand a line ",
    "a .b_ _ ½ Ⅳ é e\u0301",
    " ",
    "",
]


def stories():
    towns = ["Lindvik", "Osterby", "Marlow", "Kestrel Bay", "Dunmore", "Avonlea", "Torvik", "Ashcombe"]
    deeds = ["opens", "closes", "repairs", "sells"]
    things = ["its ferry", "a school", "the mayor's bridge", "two libraries", "a tram line", "the town hall"]
    combinations = list(itertools.product(towns, deeds, things))
    random.Random(0).shuffle(combinations)
    return [
        {
            "article": f"On day {day + 1}, {town} {deed} {thing}." + " Few were surprised." * (day % 3),
            "headline": f"{town} {deed} {thing}",
        }
        for day, (town, deed, thing) in enumerate(combinations)
    ]


UNSEEN, SEEN = stories()[:16], stories()[16:]


@registry.register_problem
class Towns(text_problems.Text2TextProblem):
    approx_vocab_size = 130
    is_generate_per_split = True
    dataset_splits = tuple(
        {"split": split, "shards": 1} for split in (problem.DatasetSplit.TRAIN, problem.DatasetSplit.EVAL)
    )

    def generate_samples(self, data_dir, tmp_dir, dataset_split):
        return ({"inputs": story["article"], "targets": story["headline"]} for story in SEEN)


def train(hparams_set):
    flags = {
        "problem": "towns",
        "model": "transformer",
        "hparams_set": hparams_set,
        "hparams": HPARAMS[hparams_set],
        "data_dir": "data",
        "tmp_dir": "data",
        "output_dir": "model",
        "generate_data": True,
        "schedule": "train",
        "train_steps": STEPS,
        "random_seed": 0,
    }
    tf.flags.FLAGS(["t2t-trainer"] + [f"--{name}={value}" for name, value in flags.items()])
    t2t_trainer.main(None)


def run(hparams_set, mode, build, times=1):
    """The values of `build(model, features)` on the unseen stories, from the checkpoint and with no
    dropout."""
    off = ",layer_prepostprocess_dropout=0,attention_dropout=0,relu_dropout=0"
    hparams = hparams_lib.create_hparams(hparams_set, HPARAMS[hparams_set] + off, "data", "towns")
    encoder = hparams.problem_hparams.vocabulary["inputs"]

    def padded(key):
        rows = [[*encoder.encode(story[key]), 1] for story in UNSEEN]
        return tf.constant([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])[:, :, None, None]

    with tf.Graph().as_default(), tf.Session() as session:
        tf.train.get_or_create_global_step()
        space = tf.constant(hparams.problem_hparams.target_space_id)
        features = {"inputs": padded("article"), "targets": padded("headline"), "target_space_id": space}
        expected = build(registry.model("transformer")(hparams, mode), features)
        tf.train.Saver().restore(session, tf.train.latest_checkpoint("model"))
        return [session.run(expected) for _ in range(times)]


def record(hparams_set):
    modes = tf.estimator.ModeKeys

    def search(model, features):
        del features["targets"]
        return model.infer(features, decode_length=20, beam_size=4, top_beams=4, alpha=0.6)

    def step(model, features):
        return model.optimize(model(features)[1]["training"])

    (logits,) = run(hparams_set, modes.EVAL, lambda model, features: model(features)[0])
    (beams,) = run(hparams_set, modes.PREDICT, search)
    encoder = Towns().get_feature_encoders("data")["inputs"]
    return {
        "ids": {text: encoder.encode(text) for text in TEXTS},
        "stories": UNSEEN,
        "logits": np.round(logits[:3, :, 0, 0].astype(float), 6).tolist(),
        "beams": [[ids[: ids.index(1) + 1] for ids in story] for story in beams["outputs"].tolist()],
        "beam_scores": beams["scores"].tolist(),
        "losses": [float(loss) for loss in run(hparams_set, modes.TRAIN, step, FURTHER_STEPS)],
    }


def main(hparams_set):
    out = os.path.abspath(hparams_set)
    os.makedirs(out)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        train(hparams_set)
        kept = ["model/hparams.json", "model/flags_t2t.txt", "data/vocab.*", f"model/*-{STEPS}.[id]*"]
        for file in itertools.chain.from_iterable(map(glob.glob, kept)):
            shutil.copy(file, out)
        with open(os.path.join(out, "expected.json"), "w") as file:
            json.dump(record(hparams_set), file)


if __name__ == "__main__":
    main(sys.argv[1])
