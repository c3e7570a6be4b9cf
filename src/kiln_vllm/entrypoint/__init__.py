"""The image's entry point, which turns a container's arguments into `vllm serve`."""
