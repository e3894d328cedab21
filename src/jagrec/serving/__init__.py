"""The MODEL folder, and what is done with it: Predictor, quantizing and export."""
