#!/bin/sh
# Succeeds once the panel and the background are drawn, and the screen has come to rest.
set -eu
windows=$(wmctrl -lx)
echo "$windows" | grep -q xfce4-panel
echo "$windows" | grep -q xfdesktop
before=$(scrot - | cksum)
sleep 1
[ "$(scrot - | cksum)" = "$before" ]
# What these read is then in RAM that every sandbox shares.
xdotool getmouselocation >/dev/null
xdpyinfo >/dev/null
pgrep -x xfwm4 >/dev/null
