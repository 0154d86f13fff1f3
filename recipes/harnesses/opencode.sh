#!/bin/sh
# Starts opencode as an ACP agent. Its stdin and stdout are the protocol.
set -eu
here=${0%/*}

# Left to itself opencode prefers its makers' hosted provider to the user's key.
case ${DORMOUSE_MODEL:-} in
    '') provider=anthropic model= ;;
    */*) provider=${DORMOUSE_MODEL%%/*} model="\"model\": \"$DORMOUSE_MODEL\"," ;;
    *) provider=anthropic model="\"model\": \"anthropic/$DORMOUSE_MODEL\"," ;;
esac
rule=ask
if [ "${DORMOUSE_APPROVE:-}" = auto ]; then
    rule=allow
fi
# No chat shows opencode's title, so the model is not asked for one.
export OPENCODE_CONFIG_CONTENT="{$model \"enabled_providers\": [\"$provider\"], \"share\": \"disabled\",
    \"agent\": {\"title\": {\"disable\": true}},
    \"permission\": {\"bash\": \"$rule\", \"edit\": \"$rule\", \"webfetch\": \"$rule\"}}"
export OPENCODE_DISABLE_MODELS_FETCH=1 OPENCODE_DISABLE_AUTOUPDATE=1
export OPENCODE_DISABLE_DEFAULT_PLUGINS=1 OPENCODE_DISABLE_LSP_DOWNLOAD=1
# With arguments it is opencode itself, for signing in.
if [ $# -eq 0 ]; then
    # opencode is built so that Bun ignores `--preload` in BUN_OPTIONS. This variable has the same effect.
    export BUN_INSPECT_PRELOAD="$here/preload.js"
    set -- acp
fi
exec "$here/node_modules/opencode-linux-@NPM_ARCH@/bin/opencode" "$@"
