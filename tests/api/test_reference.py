"""The API reference follows the code."""

from tests.support import api_reference


def test_the_reference_is_up_to_date():
    assert api_reference.PAGE.read_text(encoding="utf-8") == api_reference.reference(), "Run `make api-docs`."
