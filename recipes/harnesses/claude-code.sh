#!/bin/sh
# Starts Claude Code's ACP adapter. Its stdin and stdout are the protocol.
set -eu
here=${0%/*}
claude=$here/node_modules/@anthropic-ai/claude-agent-sdk-linux-@NPM_ARCH@/claude

# The adapter runs this script in place of Claude Code, which lets it leave out work whose result no chat shows.
if [ "${CLAUDE_CODE_EXECUTABLE:-}" = "$0" ]; then
    unset CLAUDE_CODE_EXECUTABLE
    case $* in
    *--input-format*)
        # A session that has a name does not ask the model for a title.
        set -- --name chat "$@"
        ;;
    *'auth status --json')
        # The adapter asks this at every message. With a key the answer is known without starting a second Claude Code.
        if [ -n "${ANTHROPIC_API_KEY:-}" ]; then
            exec echo '{"loggedIn": true, "apiKeySource": "ANTHROPIC_API_KEY"}'
        fi
        ;;
    esac
    exec "$claude" "$@"
fi

export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL=1
export CLAUDE_CODE_MAX_RETRIES=3
# To suggest the user's next message, it would send the model the whole conversation again after each turn.
export CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION=false
if [ -n "${DORMOUSE_MODEL:-}" ]; then
    export ANTHROPIC_MODEL="$DORMOUSE_MODEL"
fi
# With arguments it is Claude Code itself, for signing in.
[ $# -eq 0 ] || exec "$claude" "$@"
export CLAUDE_CODE_EXECUTABLE="${CLAUDE_CODE_EXECUTABLE:-$0}"
exec "$here/bin/node" "$here/node_modules/@agentclientprotocol/claude-agent-acp/dist/index.js"
