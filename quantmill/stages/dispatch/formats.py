"""From a target's number format to a policy."""

import dataclasses

from quantmill.numerics import NumberFormat, Policy
from quantmill.settings.target import Format

DYNAMIC_FORMAT = Policy(bits=8, signed=False, symmetric=False)  # The only one that the dynamic kernels have.


def policy_of(number_format: Format, bits: int, is_float8: bool) -> Policy:
    """Return the policy with one scale a tensor."""
    if is_float8:
        return Policy(format=NumberFormat.FLOAT8_E4M3, power_of_two=number_format.power_of_two)
    policy = Policy(
        bits, signed=number_format.signed, symmetric=number_format.symmetric, power_of_two=number_format.power_of_two
    )
    low, high = number_format.limits or (policy.qmin, policy.qmax)
    limits = max(low, policy.qmin), min(high, policy.qmax)
    return policy if limits == (policy.qmin, policy.qmax) else dataclasses.replace(policy, limits=limits)
