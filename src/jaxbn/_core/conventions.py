"""Each library's defaults and running average, as data."""

from typing import Any, NamedTuple

from jax import Array

from jaxbn._core import checks
from jaxbn._core.options import Options


class Convention(NamedTuple):
    momentum: float
    epsilon: float
    momentum_weighs_new: bool = False
    none_is_cumulative: bool = False  # the meaning of momentum=None
    unbiased: bool = False  # stores var * n / (n - 1)
    unbiased_if_fused: bool = False  # the same, only where TensorFlow takes its fused kernel
    epsilon_in_divisor: bool = False  # stores var * n / (n - 1 - epsilon)
    averages_std: bool = False  # under renorm, averages √(var + epsilon)
    corrected_start: bool = False
    has_count: bool = False

    def momentum_for(self, given: Any) -> Any:
        if given is None and self.none_is_cumulative:
            return "cumulative"
        is_default = given is None or (isinstance(given, str) and given == "default")
        return self.momentum if is_default else given

    def epsilon_for(self, given: Any) -> Any:
        return checks.scalar("epsilon", self.epsilon if given is None else given, 0)

    def rate_for(self, given: Any) -> Any:
        """The weight of a new batch under this momentum, or None for the cumulative average."""
        momentum = self.momentum_for(given)
        hint = " For the plain average of all batches, pass 'cumulative'."
        if isinstance(momentum, str):
            if momentum != "cumulative":
                raise ValueError(f"momentum must be a number in [0, 1], got {momentum!r}.{hint}")
            return None
        value = checks.scalar("momentum", momentum, 0, 1, hint)
        return value if self.momentum_weighs_new else 1 - value

    def for_call(self, options: Options, x: Array, channels: tuple[int, ...]) -> "Convention":
        """Settles the rules that depend on the call."""
        fused = (
            x.ndim in (4, 5)
            and channels in ((1,), (x.ndim - 1,))
            and x.dtype.itemsize <= 4
            and (options.renorm, options.ghost_size, options.axis_name) == (None, None, None)
        )
        return self._replace(
            unbiased=self.unbiased or (self.unbiased_if_fused and fused),
            averages_std=self.averages_std and options.renorm is not None,
        )


CONVENTIONS = {
    "unbiased": Convention(0.99, 1e-5, unbiased=True, corrected_start=True, has_count=True),
    "flax": Convention(0.99, 1e-5),
    "keras": Convention(0.99, 1e-3, averages_std=True),
    "tf_keras": Convention(0.99, 1e-3, unbiased_if_fused=True, averages_std=True),
    "keras2": Convention(0.99, 1e-3, unbiased=True, epsilon_in_divisor=True),
    "torch": Convention(
        0.1, 1e-5, momentum_weighs_new=True, none_is_cumulative=True, unbiased=True, has_count=True
    ),
}


def lookup(name: str) -> Convention:
    if not isinstance(name, str) or name not in CONVENTIONS:
        raise ValueError(f"convention={name!r} is unknown; use one of {list(CONVENTIONS)}.")
    return CONVENTIONS[name]
