from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kproxy.config.durations import HOUR, MILLISECOND, SECOND, format_duration, parse_duration

seeded = settings(derandomize=True, deadline=None, max_examples=300)


@pytest.mark.parametrize(
    ("text", "nanoseconds", "canonical"),
    [
        ("0", 0, "0s"),
        ("-0", 0, "0s"),
        ("90s", 90 * SECOND, "1m30s"),
        ("+1.5h", 5400 * SECOND, "1h30m0s"),
        ("24h", 24 * HOUR, "24h0m0s"),
        (".5s", 500 * MILLISECOND, "500ms"),
        ("1.s1ms", 1001 * MILLISECOND, "1.001s"),
        ("1.5us", 1500, "1.5\N{MICRO SIGN}s"),
        ("1.9ns", 1, "1ns"),
        ("-10s", -10 * SECOND, "-10s"),
        ("2562047h47m16.854775807s", 2**63 - 1, "2562047h47m16.854775807s"),
    ],
)
def test_durations_read_and_print_as_in_go(text, nanoseconds, canonical):
    assert parse_duration(text) == nanoseconds
    assert format_duration(nanoseconds) == canonical


@pytest.mark.parametrize(
    "text", ["", "30", "s", ".s", "1d", "1S", "1 s", "1s\n", "1m-1s", "1e3s", "2562048h", "1s" * 99]
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="is not a duration"):
        parse_duration(text)


@seeded
@given(st.integers(-(2**63), 2**63 - 1))
def test_every_duration_survives_printing(nanoseconds):
    assert parse_duration(format_duration(nanoseconds)) == nanoseconds


@seeded
@given(st.lists(st.sampled_from([*"0159.+-hmsun ", "9" * 18, "\N{ARABIC-INDIC DIGIT ONE}"])))
def test_any_text_is_refused_or_fits_in_64_bits(pieces):
    with suppress(ValueError):
        assert -(2**63) <= parse_duration("".join(pieces)) < 2**63
