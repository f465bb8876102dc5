"""Train on several devices, with DDP, FSDP or DeepSpeed."""
