//! Runs the files of web/e2e.

use std::path::Path;
use std::process::Command;

use super::Host;

pub const MODEL_KEY: &str = "sk-dummy-5c1d9e7a";

pub fn play(spec: &str, host: &Host, variables: &[(&str, &str)]) {
    let (web, output) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../web"),
        tempfile::tempdir().unwrap(),
    );
    let mut playwright = Command::new(web.join("node_modules/.bin/playwright"));
    playwright
        .args(["test", "--config", "e2e", &format!("/{spec}.spec.js")])
        .current_dir(web);
    playwright
        .envs([("DORMOUSE_URL", host.url()), ("DORMOUSE_KEY", host.key())])
        .envs(variables.iter().copied());
    playwright
        .env("OUTPUT_DIR", output.path().join("out"))
        .env("DORMOUSE_PROGRAM", &host.program);
    let ran = playwright
        .env("MODEL_KEY", MODEL_KEY)
        .output()
        .expect("`make test` installs Playwright");
    println!(
        "{}{}",
        String::from_utf8_lossy(&ran.stdout),
        String::from_utf8_lossy(&ran.stderr)
    );
    assert!(ran.status.success());
}
