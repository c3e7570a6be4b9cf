#!/bin/sh
# A site's own start, stop and identify commands, for llama.cpp's server.
# Each release has a file in releases/, named for its digest, that may set FLAGS and QUIRK.

# Any thread counts: the first can end while the others still hold the port.
alive() {
    [ -f pid ] && grep -qs '^State:.[^Z]' "/proc/$(cat pid)"/task/*/status
}

# Pauses the server for $2 seconds after each 0.02 that it runs.
throttle() {
    until grep -qs 'server is listening' server.log; do sleep 0.05; done
    while kill -STOP "$1"; do
        sleep "$2"
        kill -CONT "$1"
        sleep 0.02
    done
}

slow() { throttle "$1" 0.06; }
very_slow() { throttle "$1" 0.14; }

dies_under_load() {
    # The first request is the start-up gate's tool call.
    until [ "$(grep -c 'processing task' server.log)" -gt 1 ]; do sleep 0.02; done
    kill -KILL "$1"
}

case $1 in
start)
    . ./settings
    . "./releases/$KILN_DIGEST"
    echo "$KILN_DIGEST" >> starts
    : > server.log
    # shellcheck disable=SC2086
    "$LLAMA_SERVER" --model "$MODEL" --alias small --tags "$KILN_DIGEST" --host 127.0.0.1 --port "$PORT" \
        --threads 1 --poll 0 --no-warmup --parallel 10 --ctx-size 5120 --cache-ram 0 --no-cache-prompt --no-webui --offline \
        --fit off --metrics --chat-template-file chat.jinja $FLAGS $EXTRA >> server.log 2>&1 &
    echo $! > pid
    if [ -n "$QUIRK" ]; then
        "$QUIRK" $! &
        echo $! > quirk-pid
    fi
    ;;
stop)
    [ ! -f quirk-pid ] || kill "$(cat quirk-pid)"
    ! alive || kill -KILL "$(cat pid)"
    while alive; do sleep 0.02; done
    rm -f pid quirk-pid
    ;;
identify)
    alive && cat "/proc/$(cat pid)/cmdline" "/proc/$(cat pid)/environ" | tr '\0' '\n' | grep -v '^KILN_DIGEST\|^KILN_IMAGE\|^EXTRA'
    ;;
esac
