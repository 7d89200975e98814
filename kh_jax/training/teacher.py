"""Checks that a run has the frozen models that its objective requires, and that a teacher fits its
student."""

from kh_jax.config.sections import Config
from kh_jax.errors import UserError
from kh_jax.text.tokenizer import Tokenizer
from kh_jax.training.bound_objective import BoundObjective
from kh_jax.training.objectives import REFERENCE, TEACHER
from kh_jax.training.warm_start import describe_vocabulary

# The teacher reads the student's batch, so it must have been trained on input that is laid out alike.
_LAYOUT = ("target", "source_prefix", "hierarchical", "extended_vocabulary")
_KEYPHRASE_LAYOUT = ("keyphrase_template", "first_pieces_only")


def needs_teacher(config: Config) -> bool:
    return TEACHER in BoundObjective(config).requirements.frozen


def check_frozen_models(config: Config, init_from: str | None, teacher: str | None) -> None:
    """For a run that starts anew."""
    required, objective = BoundObjective(config).requirements.frozen, config.training.objective
    if REFERENCE in required and not init_from:
        raise UserError(
            f"{objective!r} compares with the model that the run starts from. Add --init-from RUN."
        )
    if TEACHER in required and not teacher:
        raise UserError(
            f"{objective!r} needs a teacher. Add --teacher RUN, or in a sweep bind Sweep.teacher."
        )
    if teacher and TEACHER not in required:
        raise UserError(
            "The objective reads no teacher. Add objectives/distillation, or leave --teacher out."
        )


def check_tokenizer(name: str, teacher: Config, theirs: Tokenizer, student: Config, ours: Tokenizer) -> None:
    if (theirs.tokens, theirs.ids_by_token()) != (ours.tokens, ours.ids_by_token()):
        raise _other_vocabulary(name, teacher, student)


def check_fit(name: str, teacher: Config, student: Config) -> None:
    """All that the two resolved configs alone can tell."""
    if len({config.backbone.vocabulary_size if config.backbone else 0 for config in (teacher, student)}) > 1:
        raise _other_vocabulary(name, teacher, student)
    reads_keyphrase, features = teacher.model.reads_keyphrase, student.features
    faults = (
        ["it reads a keyphrase, and this model does not"]
        if reads_keyphrase > student.model.reads_keyphrase
        else []
    )
    for setting in (*_LAYOUT, *(_KEYPHRASE_LAYOUT if reads_keyphrase and not faults else ())):
        if getattr(teacher.features, setting) != getattr(features, setting):
            setting = "source" if setting == "hierarchical" else setting
            theirs, ours = (getattr(each, setting) for each in (teacher.features, features))
            faults.append(f"its Features.{setting} is {theirs!r}, and this run's is {ours!r}")
    longest = features.source_length + features.keyphrase_length * getattr(teacher.model, "prompt", False)
    if teacher.backbone and longest > (teacher.backbone.resolved_family.longest(teacher.backbone) or longest):
        faults.append(f"it cannot read {longest} tokens")
    if faults:
        raise UserError(
            f"The teacher {name} cannot read this run's batches: {'; '.join(faults)}. {_other_way(name)}"
        )


def _other_vocabulary(name: str, teacher: Config, student: Config) -> UserError:
    return UserError(
        f"The teacher {name} has another vocabulary: it was trained with {describe_vocabulary(teacher)}, and "
        f"this run has {describe_vocabulary(student)}. {_other_way(name)}"
    )


def _other_way(name: str) -> str:
    return (
        f"To learn from any teacher, run `kh-jax generate {name} FILE --out headlines.jsonl --keep-article`, "
        "and prepare that file."
    )
