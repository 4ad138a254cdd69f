"""Parts of torch_npu that act when they are imported."""
