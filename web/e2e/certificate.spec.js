// The server's order of a certificate has failed, and its owner has gone past the browser's
// warning.

import { PHONE, cli, expect, test } from "./phone.js";

test("the app says what is wrong with the certificate, and what to do", async ({ device }) => {
  const phone = await device({ ...PHONE, ignoreHTTPSErrors: true, serviceWorkers: "block" });
  await phone.page.goto(`${phone.network.url}/${new URL(await cli("pair")).hash}`);
  await expect(phone.page.getByRole("alert")).toContainText(
    /certificate for app.test failed.*port 443 is open/,
  );
  await phone.look("certificate");
});
