"""The core properties. `te-norms check` and the test suite both run this list."""

from te_norms.testing.properties import activations, delayed, heads, losses, norms, quantizers, routing, stages
from te_norms.testing.runner import Case, Profile

CASES = [
    *quantizers.CASES,
    *norms.CASES,
    *activations.CASES,
    *stages.CASES,
    *heads.CASES,
    *losses.CASES,
    *routing.CASES,
    *delayed.CASES,
]


def cases_in(profile: Profile) -> list[Case]:
    return [case for case in CASES if case.quick or profile.every_case]
