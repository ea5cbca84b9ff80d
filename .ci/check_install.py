"""Checks that the installed jaxbn works, and which implementation "auto" takes."""

import sys

import jax
import jax.numpy as jnp

import jaxbn

assert "site-packages" in jaxbn.__file__, jaxbn.__file__
params, state = jaxbn.init(32)
x = 1e4 + jax.random.normal(jax.random.key(0), (4096, 32))
program = jax.jit(lambda x: jaxbn.batch_norm(params, state, x, True)[0]).lower(x).compile()
assert jnp.allclose(program(x).std(0), 1, atol=1e-4)
ran = "native" if 'custom_call_target="jaxbn_moments"' in str(program.as_text()) else "xla"
assert ran == sys.argv[1], f"{ran} ran"
print(f"Python {sys.version.split()[0]}, jax {jax.__version__}: {ran} ran")
