#!/bin/sh
# Stands in for Xvfb, xdpyinfo and startxfce4. E2B's SDK runs those to start a desktop on :0, where one is up already.
set -eu
name=${0##*/}
case "$name ${1:-}" in
'Xvfb :0')
    size=1024x768 dpi=96
    while [ $# -gt 0 ]; do
        case $1 in
        -screen) size=${3%x*} ;;
        -dpi) dpi=$2 ;;
        esac
        shift
    done
    export DISPLAY=:0
    if [ "$size" != 1024x768 ]; then
        width=${size%x*} height=${size#*x}
        xrandr --newmode "$size-" 60 "$width" "$width" "$width" "$width" "$height" "$height" "$height" "$height" || true
        xrandr --addmode VNC-0 "$size-"
        xrandr --output VNC-0 --mode "$size-"
    fi
    [ "$dpi" = 96 ] || xfconf-query --channel xsettings --property /Xft/DPI --create --type int --set "$dpi"
    ;;
xdpyinfo\ *)
    # The SDK takes its answer to mean that the screen has its size.
    pidwait --full '^/bin/(ba)?sh .*Xvfb :0 -ac -screen' || true
    exec /usr/bin/xdpyinfo "$@"
    ;;
startxfce4\ *)
    [ "${DISPLAY:-:0}" = :0 ] || exec dbus-run-session /usr/bin/startxfce4 "$@"
    ;;
*) exec "/usr/bin/$name" "$@" ;;
esac
