"""What a model is trained to do: its batches, loss, metrics, baselines and default model."""
