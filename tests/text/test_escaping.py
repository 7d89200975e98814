import pytest

from kh_jax.text.escaping import for_spreadsheet, from_spreadsheet


@pytest.mark.parametrize("text", ["=1+1", "'=1+1", "'' @home", "-5", "'-5", "'Tis the season", "'", ""])
def test_a_spreadsheet_cell_is_read_back_as_it_was_written(text):
    cell = for_spreadsheet(text)
    assert not cell.startswith("=") and from_spreadsheet(cell) == text
