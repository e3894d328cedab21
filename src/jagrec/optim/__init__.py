"""The torch.optim face of fused and dense optimizers."""
