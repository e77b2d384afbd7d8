"""Trains a sequential CNN with channels-last PyTorch, and prints its test accuracy.

The argument is a JSON job with a spec's `hidden` and `training`, its image `shape` and its `data` paths.
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn


def read_images(path, shape):
    """Return uint8 images `[count, height, width, channels]` and labels, from a table or directories."""
    if Path(path).is_dir():
        from PIL import Image

        files = sorted(Path(path).glob("*/*.jpg"))
        images, labels = np.stack([Image.open(file) for file in files]), [file.parent.name for file in files]
    else:
        import polars as pl

        frame = pl.read_parquet(path)
        images, labels = frame.select("^pixel.*$").to_numpy(order="c"), frame["digit"].to_numpy()
    indices = np.unique(labels, return_inverse=True)[1]
    return torch.tensor(images.reshape(-1, *shape), dtype=torch.uint8), torch.from_numpy(indices)


def build_layers(layer):
    match layer:
        case {"type": "conv2d", "filters": filters}:
            size = layer.get("kernel_size", 3)
            convolution = nn.LazyConv2d(filters, size, padding=size // 2, bias=layer.get("bias", True))
            return (
                [convolution] if layer.get("activation") == "linear" else [convolution, nn.ReLU(inplace=True)]
            )
        case int():
            return [nn.Flatten(), nn.LazyLinear(layer), nn.ReLU(inplace=True)]
    modules = {
        "max_pool": nn.MaxPool2d(2),
        "global_avg_pool": nn.AdaptiveAvgPool2d(1),
        "batch_norm": nn.LazyBatchNorm2d(),
        "activation": nn.ReLU(inplace=True),
    }
    return [modules[layer]]


def augment_images(images, shift=0, flip=None):
    count, height, width, _ = images.shape
    rows, columns = (
        (torch.arange(size) + torch.randint(-shift, shift + 1, (count, 1))).clamp(0, size - 1)
        for size in (height, width)
    )
    if flip:
        columns = torch.where(torch.rand(count, 1) < 0.5, width - 1 - columns, columns)
    return images[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None]]


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    training = job["training"]
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    (x, y), (test_x, test_y) = (read_images(job["data"][split], job["shape"]) for split in ("train", "test"))
    std, mean = torch.std_mean(x[:2000].float(), dim=(0, 1, 2))
    layers = [module for layer in job["hidden"] for module in build_layers(layer)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(int(y.max()) + 1))

    def compute_logits(images):
        return model(((images - mean) / std).permute(0, 3, 1, 2))  # Its strides are channels last.

    compute_logits(x[:2])  # Creates the lazy layers' weights.
    model.to(memory_format=torch.channels_last)
    rate, batch_size = training["learning_rate"], training["batch_size"]
    arrays = list(model.parameters())
    groups = [  # As in nnspec, biases and batch norm's parameters do not decay.
        {"params": [array for array in arrays if array.ndim > 1], "weight_decay": training["weight_decay"]},
        {"params": [array for array in arrays if array.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, rate, fused=True)
    step_count = training["epochs"] * math.ceil(len(x) / batch_size)
    # As nnspec's `one_cycle`: from 0.04 of the rate, to the peak after 20% of the steps, to 0.001 of it.
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, step_count, pct_start=0.2, final_div_factor=40, cycle_momentum=False
    )
    for _ in range(training["epochs"]):
        for indices in torch.randperm(len(x)).split(batch_size):
            logits = compute_logits(augment_images(x[indices], **training["augmentation"]))
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, y[indices]).backward()
            optimizer.step()
            schedule.step()
    model.eval()
    torch.save(model.state_dict(), job["model_path"])
    with torch.no_grad():
        predictions = torch.cat([compute_logits(images).argmax(dim=1) for images in test_x.split(256)])
    print(float((predictions == test_y).float().mean()))
