"""The option by which CI fails a test that skips."""

from pathlib import Path

TESTS = """
import pytest
def test_listed(): pytest.skip("needs a GPU here")
def test_unlisted(): pytest.skip("too slow")
@pytest.mark.skipif(True, reason="no compiler")
def test_marked(): pass
@pytest.mark.xfail
def test_known(): assert False
"""


def test_only_a_listed_reason_may_skip(pytester):
    here = Path(__file__).parent
    pytester.makeconftest((here / "conftest.py").read_text())
    pytester.makepyfile(test_a=TESTS, test_b="import pytest; pytest.importorskip('not_there')")
    options = "-p", "no:cacheprovider", "--continue-on-collection-errors"
    pytester.runpytest(*options).assert_outcomes(skipped=4, xfailed=1)
    strict = pytester.runpytest(*options, f"--allowed-skips={here.parent / '.ci' / 'skips.toml'}")
    strict.assert_outcomes(skipped=1, xfailed=1, failed=1, errors=2)
