import pytest
from hypothesis import given, strategies

from workbench_widgets.numbers import format_numbers, parse_numbers


@pytest.mark.parametrize(("text", "numbers"), [("", None), (" All ", None), ("7, 0 - 2 1,", (0, 1, 2, 7))])
def test_reads_what_people_type(text, numbers):
    assert parse_numbers(text, "layer", range(12)) == numbers


@given(strategies.sets(strategies.integers(0, 11), min_size=1))
def test_reads_what_it_writes(numbers):
    assert parse_numbers(format_numbers(sorted(numbers)), "layer", range(12)) == tuple(sorted(numbers))


@pytest.mark.parametrize("text", ["five", "3-1", "-1", ",", "1.5"])
def test_refuses_what_is_not_a_list(text):
    with pytest.raises(ValueError, match="such as 0-3, 7"):
        parse_numbers(text, "layer", range(12))


def test_refuses_a_number_out_of_range():
    with pytest.raises(ValueError, match=r"no head 99999999999 here\. Choose from 0-11"):
        parse_numbers("0-99999999999", "head", range(12))
