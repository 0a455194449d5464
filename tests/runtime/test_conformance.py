import onnx

from tests.support import conformance


def test_no_case_is_answered_wrongly_and_the_manual_lists_what_passes():
    results, wrong = {}, {}
    for name, case in conformance.cases().items():
        try:
            results[name] = conformance.passes(case)
        except AssertionError as error:
            wrong[name] = str(error)
    assert not wrong
    assert sum(results.values()) >= 1040
    page = conformance.PAGE.read_text()
    if f"onnx {onnx.__version__} " in page:  # another release has other cases
        assert page.endswith(conformance.table(results)), "run `make operators`"
