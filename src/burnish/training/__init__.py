"""The training loop, and the trainers that run on it. Start reading at `train.py`."""
