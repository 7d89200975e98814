import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.text.detokenize import restore
from kh_jax.text.stand_ins import StandIns
from kh_jax.text.words import is_stop_word


def letters(*ranges):
    found = [chr(code) for first, last in ranges for code in range(first, last + 1)]
    return [each for each in found if each.islower() and len(each.upper()) == 1]


SCRIPTS = [
    letters((0x61, 0x7A), (0xDF, 0x24F), (0x1E00, 0x1EFF)),
    letters((0x3AC, 0x3CE), (0x1F00, 0x1F70)),
    letters((0x430, 0x4FF)),
]
NAMES = st.one_of(*(st.text(script, min_size=3, max_size=9).map(str.capitalize) for script in SCRIPTS))
FIGURES = st.tuples(
    st.sampled_from(["", "−", "-", "+", "<", ">", "≤", "~", "£", "€", "$", "₽", "₴"]),
    st.sampled_from(["12", "4.5", "1,200", "4¼", "7½", "2⅜"]),
    st.sampled_from(["", "%", "°", "m²"]),
).map("".join)


def there_and_back(stand_ins, tokenizer, text, article):
    (ids,) = tokenizer.encode([stand_ins.substitute(text)])
    assert tokenizer.unknown not in ids
    written = tokenizer.decode(ids)
    if not tokenizer.keeps_spaces:
        written = restore(written, stand_ins.substitute(article), cased=tokenizer.cased)
    return stand_ins.respell(written, article)


def check_survival(name):
    tokenizer = read_tokenizer(name)
    stand_ins = StandIns(tokenizer)

    @settings(derandomize=True, max_examples=300, deadline=None, database=None)
    @given(NAMES, FIGURES)
    @example("Sørby", "−4.5m²")
    def check(name, figure):
        article = f"Traders said {name} expected {figure} before March."
        stand_in = stand_ins.substitute(name)
        assume(
            not is_stop_word(stand_in) and stand_in.lower() not in article.lower().replace(name.lower(), "")
        )
        assert there_and_back(stand_ins, tokenizer, f"Traders expected {figure} before {name}", article) == (
            f"Traders expected {figure} before {name}"
        )

    check()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "google/flan-t5-small",  # Every shipped T5 has its vocabulary, and every shipped BERT the next one's.
        "google/bert_uncased_L-2_H-128_A-2",
        "facebook/bart-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_names_and_figures_survive_each_real_tokenizer(name):
    check_survival(name)


@pytest.mark.parametrize("text", ["Peñalosa", "Sørby", "Łódź", "Київ", "Αθήνα", "<2%", "−12"])
def test_what_a_tokenizer_lacks_is_spelled_as_the_article_has_it(tiny_t5, text):
    tokenizer, article = read_tokenizer(tiny_t5), f"Officials said {text} starts in March."
    stand_ins = StandIns(tokenizer)
    assert there_and_back(stand_ins, tokenizer, f"Peru backs {text}", article) == f"Peru backs {text}"


def test_a_stand_in_that_the_article_also_has_stays(tiny_t5):
    stand_ins = StandIns(read_tokenizer(tiny_t5))
    assert stand_ins.respell("Sorby wins", "Sorby beat Sørby.") == "Sorby wins"
    assert stand_ins.respell("Sorby wins", "Sorby beat Sørby.", keyphrase="Sørby") == "Sørby wins"
