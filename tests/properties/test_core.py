"""The properties that `te-norms check` runs."""

import pytest

from te_norms.testing.properties import cases_in
from tests.conftest import PROFILE, SEED


@pytest.mark.parametrize("case", cases_in(PROFILE), ids=lambda case: case.name)
def test_property(case, device, record_property):
    record_property("examples", case.run(device, PROFILE.examples, SEED))
