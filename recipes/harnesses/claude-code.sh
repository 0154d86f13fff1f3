#!/bin/sh
# Starts Claude Code's ACP adapter. Its stdin and stdout are the protocol.
set -eu
here=${0%/*}

export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL=1
export CLAUDE_CODE_MAX_RETRIES=3
if [ -n "${DORMOUSE_MODEL:-}" ]; then
    export ANTHROPIC_MODEL="$DORMOUSE_MODEL"
fi
# With arguments it is Claude Code itself, for signing in.
[ $# -eq 0 ] || exec "$here/node_modules/@anthropic-ai/claude-agent-sdk-linux-@NPM_ARCH@/claude" "$@"
exec "$here/bin/node" "$here/node_modules/@agentclientprotocol/claude-agent-acp/dist/index.js"
