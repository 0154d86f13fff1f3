//! The `desktop` template: systemd and XFCE, on an X server that speaks VNC.

use dormouse_sandbox::{Image, Ready, Service};

use crate::debian::{BASE, BASE_PACKAGES, Recipe};

/// The name of the template, and of its service.
pub const NAME: &str = "desktop";
/// The VNC server's port on the guest's loopback. E2B's SDK runs a server of its own on VNC's
/// usual port.
pub const VNC_PORT: u16 = 5999;

pub(crate) const RECIPE: Recipe = Recipe {
    name: NAME,
    packages: &[
        BASE_PACKAGES,
        include_str!("../../../recipes/desktop/packages"),
    ],
    // Installing these would bring in Node.js and a part of OpenStack.
    unpacked: "novnc python3-websockify websockify",
    setup: include_str!("../../../recipes/desktop/setup.sh"),
    files: &[
        (
            "usr/local/bin/desktop-session",
            include_str!("../../../recipes/desktop/session.sh"),
        ),
        (
            "usr/local/bin/desktop-ready",
            include_str!("../../../recipes/desktop/ready.sh"),
        ),
        (
            "usr/local/bin/Xvfb",
            include_str!("../../../recipes/desktop/for-e2b.sh"),
        ),
    ],
    image,
    ..BASE
};

fn image() -> Image {
    let session = Service {
        name: NAME.into(),
        argv: vec!["desktop-session".into()],
        user: Some("user".into()),
    };
    let env = [
        ("DISPLAY", ":0"),
        ("DBUS_SESSION_BUS_ADDRESS", "unix:path=/var/lib/desktop/bus"),
        ("XDG_RUNTIME_DIR", "/var/lib/desktop"),
        ("XDG_CURRENT_DESKTOP", "XFCE"),
        ("NO_AT_BRIDGE", "1"),
    ];
    let ready = Ready::Command(vec!["desktop-ready".into()]);
    Image {
        env: env.map(|(name, value)| (name.into(), value.into())).into(),
        systemd: true,
        ..Image::serving(vec![session], ready)
    }
}
