"""One folder for each change that kiln makes to vLLM. docs/develop/features.md describes them."""
