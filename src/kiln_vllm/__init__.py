"""What runs inside the image: the entry point, the doctor, the self-test and kiln's plugin for vLLM."""
