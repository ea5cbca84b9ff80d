import os

os.environ["KERAS_BACKEND"] = "jax"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share an accelerator
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# The first platform runs the tests. Host callbacks need the CPU too.
os.environ["JAX_PLATFORMS"] = ",".join(
    dict.fromkeys(filter(None, [*os.environ.get("JAX_PLATFORMS", "").split(","), "cpu"]))
)

import jax
import pytest
from hypothesis import HealthCheck, settings

from jaxbn._passes import native

if jax.default_backend() != "cpu":  # whose products would round beyond the tolerances
    jax.config.update("jax_default_matmul_precision", "highest")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("devices") and jax.device_count() != 4:
        pytest.skip("needs four devices")
    on_cpu = jax.default_backend() == "cpu"
    if item.get_closest_marker("kernel") and (not on_cpu or native.load_error()):
        pytest.skip(native.load_error() if on_cpu else "needs the CPU")


@pytest.fixture(params=["xla", pytest.param("native", marks=pytest.mark.kernel)])
def implementation(request):
    return request.param


@pytest.fixture
def nnx():
    """Some releases of Flax cannot import NNX on the newest jax."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("JAXBN_FORBID_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skips are forbidden: {report.longrepr[-1]}"
    return report
