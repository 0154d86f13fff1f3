// A new owner's whole path, with Codex in the VM and a scripted model.

import { api, cli, eventsOf, expect, test } from "./phone.js";

test("from pairing to an approved tool call to a reply after sleep, with the network cut midway", async ({
  device,
  push,
}) => {
  const phone = await device();
  const { page, network } = phone;
  await page.goto(network.url);
  const code = page.getByLabel("Pairing code");
  await expect(code).toBeVisible();
  await page.evaluate(() => navigator.serviceWorker.ready);
  expect(network.received).toBeLessThan(150_000);
  await phone.look("pair");
  await code.fill("AAAA-AAAA");
  await code.press("Enter");
  await expect(page.getByRole("alert")).toContainText("wrong, used or expired");
  await phone.look("pair-failed");
  await code.fill(JSON.parse(await cli("pair", "--json")).code.toLowerCase());
  await phone.button("Pair this device").click();

  await page.getByRole("radio", { name: /Codex/ }).check();
  await page.getByLabel("API key").fill(process.env.MODEL_KEY);
  await phone.look("setup");
  await page.evaluate(() => {
    const note = () =>
      (window.progress = [
        window.progress,
        document.querySelector(".progress strong")?.textContent,
      ].join());
    new MutationObserver(note).observe(document.body, { subtree: true, childList: true });
  });
  await phone.button("Create the agent").click();
  await expect(page.getByText("Give codex a job")).toBeVisible();
  expect(await page.evaluate(() => window.progress)).toContain("Installing Codex");
  await phone.look("chat-empty");
  const [chat] = await api("GET", "/api/v1/chats");
  await phone.turnPushOn(push);
  await page.goBack();

  await phone.say("CUE-write a note");
  await expect(phone.log.getByText(/Waking its computer|Working/)).toBeVisible();
  await phone.look("chat-waking");
  await phone.setVisible(false);
  network.cut();
  await expect.poll(() => push.messages.at(-1)?.kind).toBe("needs_you");
  expect(push.messages.at(-1)).toMatchObject({ chat: chat.id, title: "CUE-write a note" });
  await cli("sleep", chat.sandbox);

  network.mend();
  await phone.setVisible(true);
  const card = page.getByRole("region", { name: "Approval needed" });
  await expect(card).toContainText("note.txt");
  await expect(page.locator(".bar .state")).toContainText("Asleep");
  await expect(card.locator(".primary")).toBeEnabled();
  await phone.look("chat-codex-asking");
  await card.locator(".primary").tap();
  await expect(phone.log).toContainText("The note is written.");
  expect(await cli("exec", chat.sandbox, "--", "cat", "note.txt")).toBe("from-the-agent");
  await expect(phone.button("Stop")).toBeHidden();

  await cli("sleep", chat.sandbox);
  network.cut();
  await phone.say("CUE-again after a sleep");
  await expect(page.getByText("Waiting for the network", { exact: true })).toBeVisible();
  network.mend();
  await expect(phone.log).toContainText(/Woke in [\d.]+ s.*Still here\./);
  expect((await eventsOf(chat, "user_message")).map(({ text }) => text)).toEqual([
    "CUE-write a note",
    "CUE-again after a sleep",
  ]);
  await phone.look("chat-codex");
});
