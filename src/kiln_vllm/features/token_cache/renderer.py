from dataclasses import dataclass, fields
from math import inf
from typing import Any

from kiln_vllm.features.token_cache.pieces import Cutter
from kiln_vllm.plugin.salted_cache import SaltedCache
from kiln_vllm.upstream import HfRenderer, TokenizeParams

# About 15 million tokens with their text, which is 64 full contexts.
_MIB = 256
# A longer text seldom fits. vLLM's own code cuts its tokens short before Python has to handle them.
_CHARACTERS_A_TOKEN = 8


@dataclass(frozen=True)
class _Params(TokenizeParams):
    """vLLM gives a prompt its salt only once it has its tokens."""

    salt: str | None = None
    stores: bool = False


class _Tokenised(list[int]):
    """Tokens that came from the tokenizer."""

    __slots__ = ()


class Renderer(HfRenderer):
    _cutter: Cutter | None = None

    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self._tokens = SaltedCache[tuple[int, ...]](_MIB)
        # Every piece shares one object for each token.
        self._numbers: dict[int, int] = {}

    def _prepare_tokenizer(self, tokenizer: Any) -> None:
        super()._prepare_tokenizer(tokenizer)
        # A processor of media may add tokens later.
        if not self.model_config.supports_multimodal_inputs:
            self._cutter = Cutter(tokenizer)
            highest = max([getattr(tokenizer, "max_token_id", inf), *tokenizer.added_tokens_decoder])
            self._model_has_every_token = highest < self.model_config.get_vocab_size()

    async def render_chat_async(
        self, conversations: Any, chat_params: Any, tok_params: Any = None, **options: Any
    ) -> Any:
        asked = tok_params or self.default_chat_tok_params
        params = _Params(
            **{field.name: getattr(asked, field.name) for field in fields(TokenizeParams)},
            salt=(options.get("prompt_extras") or {}).get("cache_salt"),
            # That marks a request which only counts or renders. Some have no field for their client's salt.
            stores=not options.get("skip_mm_cache"),
        )
        return await super().render_chat_async(conversations, chat_params, params, **options)

    def validate_token_ids(self, token_ids: Any, **options: Any) -> None:
        """vLLM reads them all, to find one that the model lacks."""
        if not (isinstance(token_ids, _Tokenised) and self._model_has_every_token):
            super().validate_token_ids(token_ids, **options)

    def _tokenize_prompt(self, prompt: dict[str, Any], params: Any) -> Any:
        may_fit = len(prompt["prompt"]) <= _CHARACTERS_A_TOKEN * self.model_config.max_model_len
        if self._cutter and self._cutter.names and may_fit and self._wants_only_the_texts_tokens(params):
            tokens = self._tokens_of(self._cutter.pieces(prompt["prompt"]), params)
            if params._truncation_slice(self.tokenizer, len(tokens)) is None:
                return prompt | {"prompt_token_ids": tokens}
        return super()._tokenize_prompt(prompt, params)

    def _wants_only_the_texts_tokens(self, params: Any) -> bool:
        adds_tokens = params.add_special_tokens and self.get_tokenizer().num_special_tokens_to_add()
        return isinstance(params, _Params) and not (adds_tokens or params.return_token_offsets)

    def _tokens_of(self, pieces: list[str], params: _Params) -> list[int]:
        known = {piece: self._tokens.get(params.salt, piece) or () for piece in pieces}
        if new := [piece for piece, tokens in known.items() if not tokens]:
            encoded = self.get_tokenizer()(new, add_special_tokens=False, verbose=False)["input_ids"]
            for piece, numbers in zip(new, encoded, strict=True):
                known[piece] = tuple(map(self._numbers.setdefault, numbers, numbers))
                if params.stores:
                    self._tokens.put(params.salt, piece, known[piece])
        whole = _Tokenised()
        for piece in pieces:
            whole += known[piece]
        return whole
