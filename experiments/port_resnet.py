"""Loads timm's ResNet-18 into linen, and compares it with the same net in PyTorch."""

import argparse
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import jaxbn
from experiments.resnet import ResNet

MODEL = ResNet(functools.partial(jaxbn.BatchNorm, convention="torch"))
TOLERANCE = 1e-4
TRAINING_BATCHES = 30


def pretrained() -> dict[str, np.ndarray]:
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def to_linen(weights: Mapping[str, np.ndarray]) -> Any:
    """Variables for `MODEL` from a PyTorch state dict."""
    layers: dict[tuple[str, ...], Any] = {}
    for prefix in (key.removesuffix(".weight") for key in weights if key.endswith(".weight")):
        path = prefix.replace(".0", "_0").replace(".1", "_1").split(".")
        if f"{prefix}.running_mean" in weights:
            layers["params", *path], layers["batch_stats", *path] = jaxbn.from_torch(
                weights, prefix
            )
        elif prefix == "fc":
            layers["params", "fc"] = {"kernel": weights["fc.weight"].T, "bias": weights["fc.bias"]}
        else:
            layers["params", *path] = {"kernel": weights[f"{prefix}.weight"].transpose(2, 3, 1, 0)}
    return jax.device_put(traverse_util.unflatten_dict(layers))


def in_pytorch(weights: Mapping[str, np.ndarray]) -> Callable[[np.ndarray, bool], np.ndarray]:
    """The net as a function `(images, train) -> logits` that updates its statistics in place."""
    import torch
    from torch.nn import functional

    tensors = {name: torch.tensor(array) for name, array in weights.items()}

    def net(images: np.ndarray, train: bool) -> np.ndarray:
        def conv_norm(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
            kernel = tensors[f"{conv}.weight"]
            x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
            mean, var, scale, bias = (
                tensors[f"{norm}.{name}"]
                for name in ("running_mean", "running_var", "weight", "bias")
            )
            return functional.batch_norm(x, mean, var, scale, bias, train)

        x = torch.tensor(images).permute(0, 3, 1, 2).contiguous()
        x = functional.max_pool2d(conv_norm(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
            stride = 2 if f"{block}.downsample.0.weight" in tensors else 1
            y = conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
            y = conv_norm(y, f"{block}.conv2", f"{block}.bn2")
            if stride == 2:
                x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
            x = (x + y).relu()
        return functional.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"]).numpy()

    return net


def forward(variables: Any, images: np.ndarray) -> Any:
    return MODEL.apply(variables, images, False)


def compare(weights: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> dict[str, float]:
    """The relative distance of the logits from PyTorch's, at each stage of the model's life."""
    rng, variables, reference = np.random.default_rng(0), to_linen(weights), in_pytorch(weights)
    example = rng.standard_normal(shape, np.float32)

    def distance(function: Callable[..., Any], variables: Any) -> float:
        expected = reference(example, False)
        return float(
            np.linalg.norm(jax.jit(function)(variables, example) - expected)
            / np.linalg.norm(expected)
        )

    distances = {"as loaded": distance(forward, variables)}
    train = jax.jit(functools.partial(MODEL.apply, train=True, mutable=["batch_stats"]))
    for _ in range(TRAINING_BATCHES):
        images = rng.standard_normal(shape, np.float32)
        reference(images, True)
        variables |= train(variables, images)[1]
    distances[f"after {TRAINING_BATCHES} training batches"] = distance(forward, variables)
    distances["then folded"] = distance(*jaxbn.fold(forward, variables, example))
    return distances


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use 64x64 images, not 224x224")
    shape = (8, 64, 64, 3) if parser.parse_args(argv).quick else (8, 224, 224, 3)
    with jax.default_matmul_precision("highest"):
        distances = compare(pretrained(), shape)
    for stage, distance in distances.items():
        print(f"{stage}: logits are {distance:.1e} from PyTorch's")
    if not all(distance <= TOLERANCE for distance in distances.values()):
        sys.exit(f"error: the logits should agree within {TOLERANCE}.")
    print("To time the folded net: python -m benchmarks.folding")


if __name__ == "__main__":
    main()
