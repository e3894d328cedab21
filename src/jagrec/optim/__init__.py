"""The torch.optim interface of fused optimizers; keyed optimizers, clipping and warm-up."""
