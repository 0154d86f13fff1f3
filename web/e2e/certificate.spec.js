// The server's order of a certificate has failed, and its owner has gone past the browser's
// warning.

import { PHONE, cli, expect, test } from "./phone.js";

test("the app explains a failed certificate", async ({ device }) => {
  const phone = await device({ ...PHONE, ignoreHTTPSErrors: true, serviceWorkers: "block" });
  const { page, network } = phone;
  const pairingLink = new URL(await cli("pair"));

  await page.goto(`${network.url}/${pairingLink.hash}`);

  await expect(page.getByRole("alert")).toContainText(
    /certificate for app.test failed.*port 443 is open/,
  );
  await phone.look("certificate");
});
