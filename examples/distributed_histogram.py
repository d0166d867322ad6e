"""Each process counts its share of the data with a kernel, and torch.distributed adds the counts up.

Run it with `torchrun --standalone --nproc-per-node N`, where N is at most the number of GPUs, if there are any.
"""

import os

import torch
import torch.distributed

import bytewarp as bw

BINS = 64


@bw.kernel
def count(values, counts):
    for i in range(bw.global_id(), len(values), bw.global_size()):
        bw.atomic.add(counts, values[i], 1)


def main():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if bw.gpus() else torch.device("cpu")
    if bw.gpus():
        torch.cuda.set_device(device)
    torch.distributed.init_process_group("nccl" if bw.gpus() else "gloo")
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()

    values = torch.randint(BINS, (1_000_000,), generator=torch.Generator().manual_seed(0))
    counts = torch.zeros(BINS, dtype=torch.int32, device=device)
    # The kernel is queued on torch's current stream, so the all-reduce follows it with no synchronisation.
    count[128, 256](values[rank::size].to(device), counts)
    torch.distributed.all_reduce(counts)

    assert counts.tolist() == torch.bincount(values).tolist()
    if rank == 0:
        print(f"{size} processes counted {counts.sum().item()} values")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
