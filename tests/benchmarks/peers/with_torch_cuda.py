"""Runs a training job with PyTorch on a GPU: data on the device, fused Adam, and the step as a CUDA graph."""

from itertools import pairwise

import torch

from tests.benchmarks.peers.job import read_job

WARMUP_STEP_COUNT = 3

if __name__ == "__main__":
    job = read_job()
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high" if job.precision == "tf32" else "highest")
    x, y = torch.from_numpy(job.x).float().cuda(), torch.from_numpy(job.y).cuda()
    criterion = torch.nn.CrossEntropyLoss() if job.output_size > 1 else torch.nn.BCEWithLogitsLoss()
    y = y if job.output_size > 1 else y.float()[:, None]
    sizes = pairwise([x.shape[1], *job.hidden_widths, job.output_size])
    layers = [layer for size in sizes for layer in (torch.nn.Linear(*size), torch.nn.ReLU(inplace=True))]
    model = torch.nn.Sequential(*layers[:-1]).cuda()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True, capturable=True)
    indices, loss_sum = torch.arange(job.batch_size, device="cuda"), torch.zeros((), device="cuda")

    def train_step():
        with torch.autocast("cuda", torch.bfloat16, job.precision == "bfloat16", cache_enabled=False):
            loss = criterion(model(x[indices]), y[indices])
        loss.backward()
        optimizer.step()
        loss_sum.add_(loss.detach())

    # PyTorch requires a few steps on another stream before it captures a graph.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARMUP_STEP_COUNT):
            train_step()
            optimizer.zero_grad()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        train_step()
    step_count = len(x) // job.batch_size  # A graph has one batch size, so the last rows are left out.
    for _ in range(job.epoch_count):
        loss_sum.zero_()
        permutation = torch.randperm(len(x), device="cuda")[: step_count * job.batch_size]
        for batch_indices in permutation.view(step_count, -1):
            indices.copy_(batch_indices)
            graph.replay()
    torch.save(model.state_dict(), job.model_path)
    print(float(loss_sum) / step_count)
