// The app behind a reverse proxy, which must pass on cookies, event streams and WebSockets.

import { api, cli, expect, test } from "./phone.js";

test("a phone pairs, sees an answer as it streams, and uses the terminal", async ({ device }) => {
  const chat = await api("POST", "/api/v1/agents/shell/chats", {});
  const phone = await device();
  await phone.page.goto(await cli("pair"));
  await expect(phone.page.locator(".panes")).toBeVisible();
  expect(await phone.page.context().cookies()).toMatchObject([
    { name: "__Host-dormouse_device", secure: true },
  ]);
  await phone.go(`#/chat/${chat.id}`);
  await phone.say("echo $((6 * 7)); until [ -e go ]; do sleep 0.1; done; cat go");
  await expect(phone.log.locator(".printed")).toContainText("42");

  await phone.go(`#/chat/${chat.id}/box/terminal`);
  await expect(phone.page.locator(".terminal-page")).toContainText("$");
  await phone.page.locator(".xterm-helper-textarea").pressSequentially("echo typed >x; mv x go\n");
  await expect
    .poll(async () => (await api("GET", `/api/v1/chats/${chat.id}`)).latest.text)
    .toContain("42 typed");
});
