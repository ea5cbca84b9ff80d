"""A class that `pickle` can find by its name."""

from flax import nnx


class Doubled(nnx.BatchNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)
