"""What the engine and its ranks take for granted of a request, and would end on."""

from typing import Any

import msgspec

from kiln_vllm.upstream import MsgpackDecoder, MsgpackEncoder, SamplingParams, VLLMValidationError, envs

# The sizes of the sampler's buffers. Its module is not imported, since it belongs to the ranks.
LOGIT_BIASES = ALLOWED_TOKENS = 1024
STOP_TOKENS = 128
# The engine holds a copy of the prompt for each choice.
CHOICES = 128
# The sampler divides float32 logits by it.
_PENALTIES = (1e-6, 1e6)
_INT64 = 2**63


def check(params: Any, own_stop_tokens: int, context: int) -> None:
    """`params` are as the engine would get them, so with the model's own stop tokens."""
    stops = min(STOP_TOKENS, envs.VLLM_MAX_STOP_TOKEN_IDS) - own_stop_tokens
    for field, count, limit in (
        ("logit_bias", len(params.logit_bias or ()), LOGIT_BIASES),
        ("allowed_token_ids", len(params.allowed_token_ids or ()), ALLOWED_TOKENS),
        ("stop_token_ids", len(params.all_stop_token_ids) - own_stop_tokens, stops),
    ):
        if count > limit:
            raise VLLMValidationError(
                f"{field} may have at most {limit} entries, and has {count}.", parameter=field
            )
    for field, least, most in (
        ("n", 1, CHOICES),
        ("seed", -_INT64, _INT64 - params.n),  # each further choice takes the next seed
        ("min_tokens", 0, context),
        ("repetition_penalty", *_PENALTIES),
    ):
        if (value := getattr(params, field)) is not None and not least <= value <= most:
            raise VLLMValidationError(f"{field} must be from {least} to {most}.", parameter=field)
    for field in ("kv_transfer_params", "ec_transfer_params"):
        if not isinstance((params.extra_args or {}).get(field, {}), dict):
            raise VLLMValidationError(f"{field} must be an object.", parameter=field)
    _check_that_it_arrives(params)


def check_encodable(field: str, value: object) -> None:
    try:
        MsgpackEncoder().encode(value)
    except OverflowError:
        raise VLLMValidationError(f"Integers in {field} must fit in 64 bits.", parameter=field) from None


def _check_that_it_arrives(params: Any) -> None:
    """The engine's one thread for requests validates them again as it decodes, and ends at an error."""
    try:
        MsgpackDecoder(SamplingParams).decode(MsgpackEncoder().encode(params))
    except OverflowError:
        for field in params.__struct_fields__:
            check_encodable(field, getattr(params, field))
        raise
    except msgspec.ValidationError as error:
        raise VLLMValidationError(f"The sampling parameters are not valid: {error}") from None
