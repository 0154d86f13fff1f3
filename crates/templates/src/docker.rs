//! The `docker` template: `base`, with Docker's daemon already running.

use dormouse_sandbox::{Image, Ready, Service};

use crate::debian::{BASE, BASE_PACKAGES, Recipe};

pub const NAME: &str = "docker";

pub const RECIPE: Recipe = Recipe {
    name: NAME,
    packages: &[BASE_PACKAGES, "docker.io docker-compose jq"],
    setup: include_str!("../../../recipes/docker/setup.sh"),
    files: &[
        (
            "usr/local/sbin/runc",
            include_str!("../../../recipes/docker/runc.sh"),
        ),
        (
            "usr/local/sbin/start-docker",
            include_str!("../../../recipes/docker/start.sh"),
        ),
    ],
    image,
    ..BASE
};

fn image() -> Image {
    let daemon = Service {
        name: "docker".into(),
        argv: vec!["start-docker".into()],
        user: Some("root".into()),
    };
    let probe = "test -S /run/docker.sock && docker version";
    let ready = Ready::Command(vec!["sh".into(), "-c".into(), probe.into()]);
    Image::serving(vec![daemon], ready)
}
