//! Runs the app's Playwright tests, which are in web/e2e, against a host's server.

use std::process::Command;

use super::Host;
use super::sdk::in_repository;

/// The dummy key for scripted models.
pub const MODEL_KEY: &str = "sk-dummy-5c1d9e7a";

/// Runs `web/e2e/SPEC.spec.js` with further environment variables, and asserts that it passes.
pub fn run_playwright(spec: &str, host: &Host, variables: &[(&str, &str)]) {
    let web = in_repository("web");
    let output = tempfile::tempdir().unwrap();
    let mut playwright = Command::new(web.join("node_modules/.bin/playwright"));
    playwright
        .args(["test", "--config", "e2e", &format!("/{spec}.spec.js")])
        .current_dir(web)
        .env("DORMOUSE_URL", host.url())
        .env("DORMOUSE_KEY", host.key())
        .envs(variables.iter().copied())
        .env("OUTPUT_DIR", output.path().join("out"))
        .env("DORMOUSE_PROGRAM", &host.program)
        .env("MODEL_KEY", MODEL_KEY);

    let ran = playwright
        .output()
        .expect("`make test` installs Playwright");
    let stdout = String::from_utf8_lossy(&ran.stdout);
    let stderr = String::from_utf8_lossy(&ran.stderr);
    println!("{stdout}{stderr}");
    assert!(ran.status.success());
}
