#!/bin/sh
# Follows the base template's set-up.
set -eu
cd /usr/local/bin
chmod 755 desktop-session desktop-ready Xvfb
ln -s Xvfb xdpyinfo
ln -s Xvfb startxfce4
# Its XDG_RUNTIME_DIR. The build empties /run, and the session is not root.
install -d -m 700 -o user -g user /var/lib/desktop
rm -f /var/lib/dbus/machine-id
ln -s ../../../etc/machine-id /var/lib/dbus/machine-id
# systemd would empty /tmp at every cold boot.
: >/etc/tmpfiles.d/tmp.conf

# Where E2B's SDK looks for noVNC.
ln -s ../usr/share/novnc /opt/noVNC

# The desktop was up before there was a sandbox, so its terminals take the sandbox's variables from init's file.
cat >>/etc/bash.bashrc <<'END'
if [ -z "${E2B_SANDBOX_ID:-}" ] && [ -r /run/dormouse/environment.json ]; then
    eval "$(jq -r 'to_entries[] | @sh "export \(.key + "=" + .value)"' /run/dormouse/environment.json)"
fi
END

mkdir -p /etc/firefox/policies
cat >/etc/firefox/policies/policies.json <<'END'
{"policies": {
  "Certificates": {"Install": ["/usr/local/share/ca-certificates/dormouse.crt"]},
  "DisableAppUpdate": true, "DisableTelemetry": true, "DontCheckDefaultBrowser": true, "CaptivePortal": false,
  "OverrideFirstRunPage": "", "SkipTermsOfUse": true, "DNSOverHTTPS": {"Enabled": false}
}}
END

cd /etc/xdg/xfce4
# The panel would ask about its layout, and then about the plug-ins that are not installed.
cp panel/default.xml xfconf/xfce-perchannel-xml/xfce4-panel.xml
sed -i -E 's/"(pulseaudio|power-manager-plugin|notification-plugin)"/"separator"/' xfconf/xfce-perchannel-xml/xfce4-panel.xml
# A compositor and a wallpaper would make every screenshot slower.
cat >xfconf/xfce-perchannel-xml/xfwm4.xml <<'END'
<?xml version="1.0" encoding="UTF-8"?>
<channel name="xfwm4" version="1.0">
  <property name="general" type="empty"><property name="use_compositing" type="bool" value="false"/></property>
</channel>
END
cat >xfconf/xfce-perchannel-xml/xfce4-desktop.xml <<'END'
<?xml version="1.0" encoding="UTF-8"?>
<channel name="xfce4-desktop" version="1.0">
  <property name="backdrop" type="empty"><property name="screen0" type="empty">
    <property name="monitorVNC-0" type="empty"><property name="workspace0" type="empty">
      <property name="image-style" type="int" value="0"/>
      <property name="color-style" type="int" value="0"/>
      <property name="rgba1" type="array">
        <value type="double" value="0.16"/><value type="double" value="0.25"/><value type="double" value="0.33"/>
        <value type="double" value="1"/>
      </property>
    </property></property>
  </property></property>
</channel>
END
# On a busy machine a program that types may be slow to let go of a key, which would double the letter.
cat >xfconf/xfce-perchannel-xml/keyboards.xml <<'END'
<?xml version="1.0" encoding="UTF-8"?>
<channel name="keyboards" version="1.0">
  <property name="Default" type="empty"><property name="KeyRepeat" type="bool" value="false"/></property>
</channel>
END
sed -i 's/\(name="IconThemeName" type="string" value="\)[^"]*/\1Adwaita/' xfconf/xfce-perchannel-xml/xsettings.xml
fc-cache --really-force --system-only
