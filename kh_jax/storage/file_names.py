"""The names of the files that corpora, runs and exports have in common, or are told apart by."""

from kh_jax import storage

CORPUS_MANIFEST = "corpus.json"
RUN_MANIFEST = "run.json"
RUN_CONFIG = "config.gin"
CHECKPOINTS = "checkpoints"
# In a run: the weights that training reads and never changes.
FROZEN = "frozen"
EXPORT_MANIFEST = "export.json"
TOKENIZER = "tokenizer.json"
TRAINED_ARTICLES = "trained_articles.bin"
IDF = "idf.bin"
# An export of a keyphrase model, inside the run or export that it finds keyphrases for.
KEYPHRASE_MODEL = "keyphrases"
# A copy of the entailment model's files, in a run or export whose headlines are checked.
CHECKER = "checker"
EVALUATIONS = "evaluations"
# In a run on several hosts or in a bucket: its compiled programs.
PROGRAMS = "programs"
STATUS = "status.json"


def is_corpus(location: storage.PathLike) -> bool:
    folder = storage.path(location)
    return folder.is_dir() and (folder / CORPUS_MANIFEST).exists() and (folder / "dataset_info.json").exists()
