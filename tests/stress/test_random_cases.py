"""Seeded random calls through ordinary dispatch, in memory filled with NaN, against float64."""

import pytest

from tests.stress import draws

pytestmark = pytest.mark.stress


@pytest.mark.parametrize("name", draws.names())
def test_case(name, choose, is_rehearsal):
    case = draws.draw(name)
    try:
        if is_rehearsal:
            case.explain()
        case.run(choose)
    except Exception as error:
        error.add_note(f"{name}: {case}")
        raise
