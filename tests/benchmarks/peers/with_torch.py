"""Runs a training job with PyTorch."""

from itertools import pairwise

import torch

from tests.benchmarks.peers.job import read_job

if __name__ == "__main__":
    job = read_job()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_flush_denormal(True)
    x, y = torch.from_numpy(job.x).to(device), torch.from_numpy(job.y).to(device)
    criterion = torch.nn.CrossEntropyLoss() if job.output_size > 1 else torch.nn.BCEWithLogitsLoss()
    y = y if job.output_size > 1 else y.float()[:, None]
    for seed in range(job.seed_count):
        torch.manual_seed(seed)
        sizes = pairwise([x.shape[1], *job.hidden_widths, job.output_size])
        layers = [layer for size in sizes for layer in (torch.nn.Linear(*size), torch.nn.ReLU(inplace=True))]
        model = torch.nn.Sequential(*layers[:-1]).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
        for epoch in range(1, job.epoch_count + 1):
            loss_sum = 0.0
            for batch_indices in torch.randperm(len(x), device=device).split(job.batch_size):
                loss = criterion(model(x.index_select(0, batch_indices)), y.index_select(0, batch_indices))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if epoch == job.epoch_count:
                    loss_sum += loss.detach() * len(batch_indices)
        torch.save(model.state_dict(), job.model_path)
    print(float(loss_sum) / len(x))
