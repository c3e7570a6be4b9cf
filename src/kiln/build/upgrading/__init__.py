"""`kiln upgrade`: move the pins, the patches and the list of kernels to another vLLM."""
