from tests.sharding.conftest import mesh  # noqa: F401
from tests.training.conftest import _stand_in, compare, launches  # noqa: F401
