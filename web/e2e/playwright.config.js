// The Rust tests in crates/dormouse/tests/vm/app.rs start the server, and then run one of these
// files.

import { execFileSync, execSync } from "node:child_process";
import { mkdirSync } from "node:fs";
import { defineConfig } from "@playwright/test";

const chromium =
  process.env.DORMOUSE_TEST_CHROMIUM ??
  execSync("command -v chromium || command -v google-chrome").toString().trim();

const { SECURE_URL, SECURE_PORT, TRUSTED_ROOT } = process.env;
const secure = SECURE_URL ? `MAP ${new URL(SECURE_URL).host}:443 127.0.0.1:${SECURE_PORT}, ` : "";

/** A home in which the browser trusts the test's CA, as a phone trusts Let's Encrypt. */
function trusting(root) {
  const home = `${process.env.OUTPUT_DIR}-home-${process.pid}`;
  const certutil = (...words) =>
    execFileSync("certutil", ["-d", `sql:${home}/.pki/nssdb`, ...words]);
  mkdirSync(`${home}/.pki/nssdb`, { recursive: true });
  certutil("-N", "--empty-password");
  certutil("-A", "-n", "test", "-t", "CP,,", "-i", root);
  return home;
}

export default defineConfig({
  workers: 1,
  reporter: "list",
  outputDir: process.env.OUTPUT_DIR,
  // These only turn a hang into a failure. No test measures speed.
  timeout: 600_000,
  expect: { timeout: Number(process.env.DORMOUSE_TEST_PATIENCE_MS ?? 300_000) },
  use: {
    actionTimeout: Number(process.env.DORMOUSE_TEST_PATIENCE_MS ?? 300_000),
    launchOptions: {
      executablePath: chromium,
      args: [
        "--disable-gpu",
        "--no-proxy-server",
        `--host-resolver-rules=${secure}MAP *localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1`,
      ],
      env: TRUSTED_ROOT && { ...process.env, HOME: trusting(TRUSTED_ROOT) },
    },
  },
});
