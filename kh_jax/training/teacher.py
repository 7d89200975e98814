"""Checks that a run has the frozen models that its objective requires, and that a teacher fits its student.

The frozen models are the reference, which is the model of `--init-from`, and the teacher, from `--teacher`.
"""

from kh_jax.config.sections import Config
from kh_jax.errors import UserError
from kh_jax.text.tokenizer import Tokenizer
from kh_jax.training.bound_objective import BoundObjective
from kh_jax.training.objectives import REFERENCE, TEACHER
from kh_jax.training.warm_start import describe_vocabulary

# The teacher reads the student's batches, so these fields of `Features` must be the same for both.
_INPUT_FORMAT_SETTINGS = ("target", "source_prefix", "hierarchical", "extended_vocabulary")
_KEYPHRASE_FORMAT_SETTINGS = ("keyphrase_template", "first_pieces_only")


def needs_teacher(config: Config) -> bool:
    return TEACHER in BoundObjective(config).requirements.frozen


def check_frozen_models(config: Config, init_from: str | None, teacher: str | None) -> None:
    """Raises if a new run lacks a model that its objective requires, or has a teacher that it would not
    use."""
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


def check_tokenizer(
    name: str, teacher: Config, teacher_tokenizer: Tokenizer, student: Config, student_tokenizer: Tokenizer
) -> None:
    """Raises if the two tokenizers differ in vocabulary. `name` identifies the teacher in the error."""
    if (teacher_tokenizer.tokens, teacher_tokenizer.ids_by_token()) != (
        student_tokenizer.tokens,
        student_tokenizer.ids_by_token(),
    ):
        raise _vocabulary_error(name, teacher, student)


def check_teacher_compatible(name: str, teacher: Config, student: Config) -> None:
    """Raises if the two resolved configs show that the teacher cannot read the student's batches. `name`
    identifies the teacher in the error."""
    if len({config.backbone.vocabulary_size if config.backbone else 0 for config in (teacher, student)}) > 1:
        raise _vocabulary_error(name, teacher, student)
    reads_keyphrase, features = teacher.model.reads_keyphrase, student.features
    problems = (
        ["it reads a keyphrase, and this model does not"]
        if reads_keyphrase and not student.model.reads_keyphrase
        else []
    )
    for setting in (
        *_INPUT_FORMAT_SETTINGS,
        *(_KEYPHRASE_FORMAT_SETTINGS if reads_keyphrase and not problems else ()),
    ):
        if getattr(teacher.features, setting) != getattr(features, setting):
            # `hierarchical` is derived from `source`, which is the setting that the user can change.
            setting = "source" if setting == "hierarchical" else setting
            teacher_value, student_value = (getattr(each, setting) for each in (teacher.features, features))
            problems.append(
                f"its Features.{setting} is {teacher_value!r}, and this run's is {student_value!r}"
            )
    input_length = features.source_length + (
        features.keyphrase_length if getattr(teacher.model, "prompt", False) else 0
    )
    if teacher.backbone and input_length > (
        teacher.backbone.resolved_family.max_length(teacher.backbone) or input_length
    ):
        problems.append(f"it cannot read {input_length} tokens")
    if problems:
        raise UserError(
            f"The teacher {name} cannot read this run's batches: {'; '.join(problems)}. "
            f"{_sequence_distillation_hint(name)}"
        )


def _vocabulary_error(name: str, teacher: Config, student: Config) -> UserError:
    return UserError(
        f"The teacher {name} has another vocabulary: it was trained with {describe_vocabulary(teacher)}, and "
        f"this run has {describe_vocabulary(student)}. {_sequence_distillation_hint(name)}"
    )


def _sequence_distillation_hint(name: str) -> str:
    return (
        f"To learn from any teacher, run `kh-jax generate {name} FILE --out headlines.jsonl --keep-article`, "
        "and prepare that file."
    )
