"""The portable backend: plain PaddlePaddle operations, on whatever device the installed Paddle has."""
