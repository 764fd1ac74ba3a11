"""Checks a plan that a user has edited, and carries each edit to the configs that depend on it."""

from quantmill.errors import InputError
from quantmill.numerics import extremes
from quantmill.quantization import Plan, Platform, Port, State
from quantmill.stages.biases import settle_biases

_NO_REASON = "an edit of the plan keeps it so"


def settle_edits(plan: Plan) -> None:
    for name, platform in plan.platforms.items():
        if platform is Platform.QUANTIZED and name not in plan.operations:
            raise InputError(f"{name} was removed from plan.operations. Leave it there, and call its keep_float().")
    ports = plan.ports()
    # Gathered first, as keep_float cuts the links.
    sources = {config: config if config.state is State.FP32 else config.dominated_by for _, _, config in ports}
    for config, source in sources.items():
        if source.state is State.FP32:
            config.keep_float(source.reason or _NO_REASON)
    for port in ports:
        if port.config.state is State.ACTIVATED and not port.config.policy.dynamic:
            _require_valid_encoding(plan, port)
    if all(config.state is not State.INITIAL for _, _, config in ports):  # Otherwise calibration is still to come.
        settle_biases(plan)


def _require_valid_encoding(plan: Plan, port: Port) -> None:
    config, policy = port.config, port.config.policy
    scale, zero_point = config.encoding()
    has_many = policy.axis is not None and port.value.is_initializer()
    shape = extremes(plan.variable(port.value).value, policy)[0].shape if has_many else ()
    low, high = (0, 0) if policy.symmetric else (policy.qmin, policy.qmax)
    if not scale.shape == zero_point.shape == shape:
        fault = f"a scale and a zero point of shape {list(shape)}, not {list(scale.shape)} and {list(zero_point.shape)}"
    elif not (scale.isfinite() & (scale > 0)).all():
        fault = "a scale that is positive and finite"
    elif not (zero_point == zero_point.round().clamp(low, high)).all():
        fault = f"a whole zero point from {low} to {high}"
    else:
        return
    raise InputError(f"The policy of {config.id} needs {fault}. Give that to its activate().")
