#!/bin/sh
# Starts Codex's ACP adapter. Its stdin and stdout are the protocol.
set -eu
here=${0%/*}

# Codex reads these before any session exists, so they cannot come from the environment. The user may edit them.
if [ ! -s "$HOME/.codex/config.toml" ]; then
    mkdir -p "$HOME/.codex"
    cat >"$HOME/.codex/config.toml" <<'TOML'
check_for_update_on_startup = false

[analytics]
enabled = false

[features]
apps = false
enable_request_compression = false
plugins = false
remote_plugin = false
unbounded_connection_retries = false
TOML
fi

# A provider of our own takes the key from the environment and needs no sign-in.
provider='{"name": "OpenAI API", "base_url": "https://api.openai.com/v1", "env_key": "OPENAI_API_KEY",
    "wire_api": "responses", "supports_websockets": false, "request_max_retries": 3, "stream_max_retries": 3}'
model=${DORMOUSE_MODEL:+\"model\": \"$DORMOUSE_MODEL\",}
export CODEX_CONFIG="{$model \"model_providers\": {\"dormouse\": $provider}}"
# With no key it uses whatever sign-in the user has made in the sandbox.
[ -z "${OPENAI_API_KEY:-}" ] || export MODEL_PROVIDER=dormouse
export INITIAL_AGENT_MODE=read-only NO_BROWSER=1
export CODEX_PATH="$here/node_modules/@openai/codex-linux-@NPM_ARCH@/vendor/@ARCH@-unknown-linux-musl/bin/codex"
# With arguments it is Codex itself, for signing in.
[ $# -eq 0 ] || exec "$CODEX_PATH" "$@"
exec "$here/bin/node" --import "$here/preload.mjs" "$here/node_modules/@agentclientprotocol/codex-acp/dist/index.js"
