"""No offset wraps in a buffer of over 2^31 elements, and attention is right over 262,144 keys."""

import subprocess
import sys

import pytest

import jaxkern
from tests import huge_tests
from tests.stress import huge

pytestmark = pytest.mark.stress

SECONDS = 150


@pytest.mark.timeout(SECONDS + 30)
@pytest.mark.parametrize("name", huge.CALLS)
def test_sampled_rows_match_float64(name, is_rehearsal):
    if is_rehearsal:
        call = huge.CALLS[name](huge.LIMIT)
        for implementation in call.implementations:
            jaxkern.explain(call.function(implementation), call.seeds, target="h100")
        huge.check(huge.CALLS[name](huge.REHEARSED_LIMIT), ["xla"])
        return
    command = [sys.executable, "-m", huge.__name__, name]
    subprocess.run(command, env=huge_tests.child_environment(), timeout=SECONDS, check=True)
