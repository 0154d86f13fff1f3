#!/bin/sh
# The `desktop` service: an X server that speaks VNC on loopback, a session bus, and XFCE.
set -eu
trap 'kill ${helpers:-} 2>/dev/null || true' EXIT
# A cold boot leaves the last one's.
rm -f /tmp/.X0-lock /tmp/.X11-unix/X0 "$XDG_RUNTIME_DIR/bus"

# Mesa's software GL takes seconds to load, and nothing here needs it.
Xtigervnc :0 -ac -geometry 1024x768 -depth 24 -dpi 96 -nolisten tcp -extension GLX -desktop dormouse \
    -localhost -rfbport 5999 -SecurityTypes None -AlwaysShared -FrameRate 20 -UseBlacklist=0 &
helpers=$!
dbus-daemon --session --nofork --nopidfile --address="$DBUS_SESSION_BUS_ADDRESS" &
helpers="$helpers $!"
until [ -S "$XDG_RUNTIME_DIR/bus" ] && xprop -root >/dev/null 2>&1; do
    # shellcheck disable=SC2086 # It is a list of words.
    for helper in $helpers; do kill -0 $helper; done
    sleep 0.2
done
xfce4-session
# After a log-out, init starts it again.
exit 1
