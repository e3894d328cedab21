"""Train a DLRM in a sharded, pipelined loop of your own.

    torchrun --standalone --nproc-per-node 2 examples/sharded_dlrm.py
    torchx run -s local_cwd dist.ddp -j 1x2 --script examples/sharded_dlrm.py

The data is random, with labels that follow from the ids.
"""

import torch
import torch.distributed as dist

import jagrec

ROWS = {"user": 1_000, "item": 500, "tag": 50}


def batches(count: int, seed: int):
    """Each rank gets others."""
    for batch in jagrec.RandomRecDataset(
        list(ROWS),
        batch_size=256,
        hash_sizes=list(ROWS.values()),
        ids_per_feature=1,
        num_dense=4,
        manual_seed=seed,
        num_batches=count,
        num_generated_batches=-1,
        rank=dist.get_rank(),
        world_size=dist.get_world_size(),
    ):
        labels = batch.sparse_features["item"].values() % 3 == 0
        yield jagrec.Batch(batch.dense_features, batch.sparse_features, labels.float())


def run(pipeline: jagrec.TrainPipelineSparseDist, data) -> dict[str, float]:
    metrics = jagrec.Metrics(["auc", "ne"])
    while True:
        try:
            _, logits, labels = pipeline.progress(data)
        except StopIteration:
            return metrics.compute()  # Over the batches of all ranks.
        metrics.update(logits.sigmoid(), labels)


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    device = torch.device("cpu")

    # On the meta device tables take no memory. Each rank allocates only its part.
    tables = [jagrec.EmbeddingBagConfig(rows, 16, name) for name, rows in ROWS.items()]
    collection = jagrec.EmbeddingBagCollection(tables, device="meta")
    jagrec.apply_optimizer_in_backward(jagrec.RowWiseAdagrad, collection.parameters(), {"lr": 0.1})
    dlrm = jagrec.DLRM(collection, 4, [32, 16], [32, 1], dense_device=device)
    model = jagrec.DistributedModelParallel(jagrec.DLRMTrain(dlrm), device=device)

    dense = dict(jagrec.in_backward_optimizer_filter(model.named_parameters()))
    optimizer = torch.optim.Adam(dense.values(), lr=0.01)
    pipeline = jagrec.TrainPipelineSparseDist(model, optimizer, device)

    run(pipeline, batches(100, seed=0))
    model.eval()
    found = run(pipeline, batches(10, seed=1))
    if dist.get_rank() == 0:
        print(f"{model.plan}\ntest: AUC {found['auc']:.3f}, NE {found['ne']:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
