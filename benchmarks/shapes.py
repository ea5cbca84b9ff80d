"""The shapes that benchmarks and tests use. Features are last."""

CPU = ((4096, 1024), (128, 28, 28, 32), (32, 56, 56, 64), (32, 14, 14, 256), (32, 7, 7, 2048))
SMALL = (60, 100)
GPU = ((128, 56, 56, 256), (256, 28, 28, 64), (256, 14, 14, 1024), (65536, 512))
NETWORKS = ("ResNet-50", "MobileNetV2", "EfficientNet-B0")
# These have no blocks of layers to put under `remat`.
PLAIN_NETWORKS = ("VGG-11", "DenseNet-121", "U-Net")
IMAGES, IMAGES_IN_FLOAT32 = (128, 224, 224, 3), (64, 224, 224, 3)


def of_network(name: str, dtype: str) -> tuple[int, ...]:
    """Its input on an accelerator."""
    own = {"U-Net": (32, 256, 256, 3), "PointNet MLP": (128, 2048, 3)}
    return own.get(name, IMAGES_IN_FLOAT32 if dtype == "float32" else IMAGES)
