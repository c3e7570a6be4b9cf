"""One folder for each change that kiln makes to vLLM. docs/features.md describes them."""
