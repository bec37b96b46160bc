import os
import random

import pytest


@pytest.fixture
def trials():
    """A generator of randomness for each trial. `make fuzz` asks for more, and FUZZ_SEED others."""
    first = int(os.environ.get("FUZZ_SEED", "0")) * 10**9
    count = int(os.environ.get("FUZZ_TRIALS", "60"))
    return [random.Random(first + trial) for trial in range(count)]
