"""The names of the files and folders inside corpora, runs and exports."""

from kh_jax import storage

CORPUS_MANIFEST = "corpus.json"
RUN_MANIFEST = "run.json"
RUN_CONFIG = "config.gin"
CHECKPOINTS = "checkpoints"
# The folder of a run's frozen weights, which training reads and never updates.
FROZEN = "frozen"
EXPORT_MANIFEST = "export.json"
TOKENIZER = "tokenizer.json"
# Hashes of the articles that the model was trained on, so that evaluation can leave them out.
TRAINED_ARTICLES = "trained_articles.bin"
IDF = "idf.bin"
# An export of a keyphrase model, inside the run or export that it finds keyphrases for.
KEYPHRASE_MODEL = "keyphrases"
# A copy of the entailment model's files, in a run or export whose headlines are checked.
CHECKER = "checker"
EVALUATIONS = "evaluations"
# The compilation cache of a run that is on several hosts or in a bucket.
PROGRAMS = "programs"
STATUS = "status.json"


def is_corpus(location: storage.PathLike) -> bool:
    folder = storage.path(location)
    return folder.is_dir() and (folder / CORPUS_MANIFEST).exists() and (folder / "dataset_info.json").exists()
