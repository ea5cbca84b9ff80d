"""The shapes that benchmarks and tests use. Features are last."""

CPU = ((4096, 1024), (128, 28, 28, 32), (32, 56, 56, 64), (32, 14, 14, 256), (32, 7, 7, 2048))
SMALL = (60, 100)
GPU = ((128, 56, 56, 256), (256, 28, 28, 64), (256, 14, 14, 1024), (65536, 512))
NETWORKS = ("ResNet-50", "MobileNetV2", "EfficientNet-B0")
# These have no blocks of layers to put under `remat`.
PLAIN_NETWORKS = ("VGG-11", "DenseNet-121", "U-Net")
