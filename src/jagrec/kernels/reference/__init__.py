"""The back end in plain PyTorch: it runs on any device, and is the oracle of the others."""
