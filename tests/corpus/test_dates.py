import datetime
import math

import pytest

from kh_jax.corpus.dates import read_dates
from kh_jax.errors import UserError


def read(*texts, order=None, language="en"):
    return [
        None if math.isnan(time) else f"{datetime.datetime.fromtimestamp(time, datetime.UTC):%F %H:%M}"
        for time in read_dates(texts, order, language).values()
    ]


@pytest.mark.parametrize(
    "text",
    [
        "2021-05-03",
        "20210503",
        "2021/5/3",
        "2021.05.03",
        "3 May 2021",
        "May 3rd, 2021",
        "03-May-21",
        "1620000000",
    ],
)
def test_a_day_as_people_write_it(text):
    assert read(text) == ["2021-05-03 00:00"]


@pytest.mark.parametrize(
    "text",
    [
        "2021-05-03T16:30:00+02:00",
        "Mon, 03 May 2021 14:30:00 GMT",
        "May 3, 2021 10:30 AM EDT",
        "Mon May 03 2021 16:30:00 GMT+0200 (Central European Summer Time)",
        "1620052200000",
        "20210503143000",
        "5/3/21 2:30 PM",
        "5/3/21 10:30 -0400",
    ],
)
def test_a_time_keeps_its_zone(text):
    assert read(text, order="MDY") == ["2021-05-03 14:30"]


@pytest.mark.parametrize(
    ("text", "language"),
    [("3 mai 2021", "fr"), ("Montag, 3. Mai 2021", "de"), ("3 мая 2021 г.", "ru"), ("2021年5月3日", "zh")],
)
def test_months_follow_the_language(text, language):
    assert read(text, language=language) == ["2021-05-03 00:00"]


@pytest.mark.parametrize(
    "text", ["", "yesterday", "2 days ago", "3 May", "14:30", "030521", "31/31/2021", "n/a"]
)
def test_what_names_no_date_is_not_guessed(text):
    assert read(text) == [None]


def test_other_rows_or_the_flag_settle_the_order():
    assert read("03/04/2021", "25/04/2021")[0] == read("3.4.21", "25.4.21")[0] == "2021-04-03 00:00"
    assert read("03/04/2021", "04/25/2021")[0] == read("03/04/2021", order="MDY")[0] == "2021-03-04 00:00"
    assert read("21/04/03", order="YMD") == ["2021-04-03 00:00"]
    assert read("04/04/2021", "2021-05-03") == ["2021-04-04 00:00", "2021-05-03 00:00"]
    assert read("25/04/2021", "04/25/2021", order="DMY")[1] is None


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["03/04/2021", "2021-04-25"], r"'03/04/2021' may be 03 April 2021 \(--date-order DMY\) or 04 March"),
        (["3. 4. 2021 14:30"], "ambiguous"),
        (["21/04/03", "21/04/25"], "--date-order YMD"),
        (["25/04/2021", "04/25/2021"], "'25/04/2021' and '04/25/2021' put day and month in different orders"),
    ],
)
def test_an_unsettled_order_is_refused_by_name(texts, message):
    with pytest.raises(UserError, match=message):
        read(*texts)
