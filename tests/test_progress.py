import pytest

from workbench.progress import reporting


@pytest.mark.parametrize("parts", [6, 9, 10])
def test_fractions_end_at_exactly_one(parts):
    heard = []
    with reporting(heard.append, "work", 1) as advance:
        for _ in range(parts):
            advance(1 / parts)
    assert heard[-2] < heard[-1] == 1
