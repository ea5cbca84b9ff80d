"""One of two processes that recalibrate on a batch that they share. Arguments: address, index."""

import sys

import jax
import numpy as np

import jaxbn
from jaxbn._tools.variables import trees
from tests.helpers import assert_close
from tests.tools.frameworks import Linen, X

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))
    model, mesh = Linen(), jax.sharding.Mesh(jax.devices(), "i")
    expected = model.recalibrated([X, 2 * X]).variables
    z = X @ model.arrays()["first", "dense", "kernel"]
    first = {"mean": 1.5 * z.mean(0), "var": 2.5 * z.var(0, ddof=1)}
    assert_close(expected["batch_stats"]["first"]["bn"], first)

    def spread(array, *spec):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)

    batches = [spread(X, "i"), spread(2 * X, "i")]
    plain, specs = model.forwards[False], (jax.P(), jax.P("i"))
    synchronized = jaxbn.swap(lambda v, x: plain(v, x)[0], axis_name="i")
    manual = jax.shard_map(synchronized, mesh=mesh, in_specs=specs, out_specs=specs[1])
    for forward, variables in [
        (plain, jax.tree.map(lambda leaf: spread(leaf, "i"), model.variables)),
        (manual, model.variables),
    ]:
        new = jaxbn.recalibrate(forward, variables, batches)
        assert jaxbn.diagnose(forward, new, batches).layers[0].mean_gap < 1e-5
        assert_close(jax.tree.map(trees.to_host, new), expected)
