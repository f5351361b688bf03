"""The PyTorch backend: a stock `transformers` model, run over prefix trees."""
