// The app behind a reverse proxy, which must pass on cookies, event streams and WebSockets.

import { api, cli, expect, getChat, test } from "./phone.js";

async function latestText(chat) {
  const { latest } = await getChat(chat);
  return latest.text;
}

test("the app behind a reverse proxy", async ({ device }) => {
  const chat = await api("POST", "/api/v1/agents/shell/chats", {});
  const phone = await device();
  const { page } = phone;

  await test.step("pairing sets a secure cookie", async () => {
    await page.goto(await cli("pair"));
    await expect(page.locator(".panes")).toBeVisible();
    const cookies = await page.context().cookies();
    expect(cookies).toMatchObject([{ name: "__Host-dormouse_device", secure: true }]);
  });

  await test.step("an answer streams before its turn ends", async () => {
    await phone.go(`#/chat/${chat.id}`);
    await phone.say("echo $((6 * 7)); until [ -e go ]; do sleep 0.1; done; cat go");
    await expect(phone.log.locator(".printed")).toContainText("42");
  });

  await test.step("the terminal reaches the sandbox", async () => {
    await phone.go(`#/chat/${chat.id}/box/terminal`);
    await expect(page.locator(".terminal-page")).toContainText("$");
    await page.locator(".xterm-helper-textarea").pressSequentially("echo typed >x; mv x go\n");
    await expect.poll(() => latestText(chat)).toContain("42 typed");
  });
});
