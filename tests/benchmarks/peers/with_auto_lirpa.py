"""Trains a dense MNIST classifier by IBP with auto_LiRPA, and prints its accuracy and certified accuracy.

auto_LiRPA 0.3 needs an older Python and PyTorch, so this file imports nothing from the project.
"""

import json
import sys

import polars as pl
import torch
from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm

MEAN, STANDARD_DEVIATION, RADIUS, BATCH_SIZE, PEAK_RATE = 0.1307, 0.3081, 0.1, 256, 0.005
WARMUP_FRACTION, FINAL_CLEAN_WEIGHT = 0.4, 0.5


def read_split(path):
    frame = pl.read_parquet(path)
    return torch.tensor(frame.drop("digit").to_numpy()) / 255, torch.tensor(frame["digit"].to_numpy()).long()


def normalize(images):
    return (images - MEAN) / STANDARD_DEVIATION


def compute_logits_and_margins(model, images, labels, radius):
    lower, upper = (normalize((images + offset).clamp(0, 1)) for offset in (-radius, radius))
    inputs = BoundedTensor(normalize(images), PerturbationLpNorm(norm=float("inf"), x_L=lower, x_U=upper))
    differences = torch.eye(10)[labels][:, None] - torch.eye(10)[None]
    logits = model(inputs)
    return logits, model.compute_bounds(IBP=True, C=differences, method=None, bound_upper=False)[0]


if __name__ == "__main__":
    train_path, test_path, widths, epoch_count = json.loads(sys.argv[1])
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    images, labels = read_split(train_path)
    sizes = [784, *widths, 10]
    layers = []
    for index in range(len(sizes) - 1):
        layers += [torch.nn.Linear(*sizes[index : index + 2]), torch.nn.ReLU()]
    model = BoundedModule(torch.nn.Sequential(*layers[:-1]), images[:1])
    steps = [indices for _ in range(epoch_count) for indices in torch.randperm(len(images)).split(BATCH_SIZE)]
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, len(steps), pct_start=0.2)
    criterion = torch.nn.CrossEntropyLoss()
    for step, indices in enumerate(steps):
        radius_scale, targets = min((step + 1) / (WARMUP_FRACTION * len(steps)), 1), labels[indices]
        logits, margins = compute_logits_and_margins(model, images[indices], targets, radius_scale * RADIUS)
        robust_weight = radius_scale * (1 - FINAL_CLEAN_WEIGHT)
        loss = (1 - robust_weight) * criterion(logits, targets) + robust_weight * criterion(-margins, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    images, labels = read_split(test_path)
    with torch.no_grad():
        logits, margins = compute_logits_and_margins(model, images, labels, RADIUS)
    is_correct, is_certified = logits.argmax(dim=1) == labels, (margins > 0).sum(dim=1) == 9
    print(json.dumps([float(array.float().mean()) for array in (is_correct, is_certified)]))
