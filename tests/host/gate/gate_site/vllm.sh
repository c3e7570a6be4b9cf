#!/bin/sh
# The `vllm` of the test's tiny images: llama.cpp for `serve`, and vLLM's own client for `bench serve`.
. /site/settings
if [ "$1" = bench ]; then
    exec "$VLLM_RS" "$@" --prompt-token-ids
fi
if [ "$2" = bash ]; then  # as the real entry point runs a command in place of the server
    shift
    exec "$@"
fi
# shellcheck disable=SC2046
exec "$LLAMA_SERVER" --model "$2/model.gguf" --alias small --host 127.0.0.1 --port "$PUBLISHED_PORT" \
    --threads 1 --poll 0 --no-warmup --parallel 10 --ctx-size 5120 --cache-ram 0 --no-webui --offline \
    --fit off --chat-template-file /site/chat.jinja $(cat /flags)
