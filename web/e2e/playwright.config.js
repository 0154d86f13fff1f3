// The Rust tests in crates/dormouse/tests/vm/app.rs start the server, and then run one of these files.

import { execSync } from "node:child_process";
import { defineConfig } from "@playwright/test";

const chromium =
  process.env.DORMOUSE_TEST_CHROMIUM ?? execSync("command -v chromium || command -v google-chrome").toString().trim();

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
      args: ["--disable-gpu", "--host-resolver-rules=MAP *localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
    },
  },
});
