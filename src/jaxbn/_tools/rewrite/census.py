"""Lists the batch-norm layers that a function runs."""

import dataclasses
import json
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxbn._core.call import Call, Edit, edits
from jaxbn._program import graph
from jaxbn._tools.rewrite import containers

_LABEL = "jaxbn_census"

# The paths of layers, by what is known of them: a module's variables have "held" them, their module
# was "entered", they "ran" as ours, or they ran "under a rule" of `custom_vjp` or `custom_jvp`.
# The path of a call outside linen is None.
Census = dict[str, dict[Any, None]]

# Those being taken while Python runs. They miss the layers inside a trace that is reused.
live: ContextVar[tuple[Census, ...]] = ContextVar("live", default=())


def blank() -> Census:
    return {"held": {}, "entered": {}, "ran": {}, "under a rule": {}}


@dataclasses.dataclass(frozen=True)
class Counted:
    edit: Edit

    def __call__(self, call: Call) -> Call:
        noted(None, "ran", [call.path])
        return self.edit(call)


class _Label:
    """The edit for a trace that `read` takes. Inference accepts any batch and changes nothing."""

    only_looks = True

    def __call__(self, call: Call) -> Call:
        call = call._replace(train=False, frozen=True)
        return call._replace(instead=lambda _: noted(call.evaluate()[0], "ran", [call.path]))


label = _Label()


def noted(result: Any, fact: str, paths: Iterable[Any]) -> Any:
    for census in live.get():
        census[fact].update(dict.fromkeys(paths))
    if label not in edits.value:
        return result
    name, arrays = _LABEL + json.dumps([fact, paths]), containers.found(result, _is_array)
    return containers.replaced(result, _is_array, checkpoint_name(arrays, name))


def read(program: Any) -> Census:
    census = blank()
    for step in graph.equations(program):
        if step.primitive.name in graph.CUSTOM_CALLS:
            census["under a rule"] |= read(step.params["call_jaxpr"])["ran"]
        if step.primitive.name == "name" and step.params["name"].startswith(_LABEL):
            fact, paths = json.loads(step.params["name"].removeprefix(_LABEL))
            census[fact].update(dict.fromkeys(path if path is None else (*path,) for path in paths))
    return census


def _is_array(value: Any) -> bool:
    return isinstance(value, Array)
