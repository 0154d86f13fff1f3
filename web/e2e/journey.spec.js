// A new owner's whole path, with Codex in the VM and a scripted model.

import { api, cli, execIn, expect, test, userMessagesOf } from "./phone.js";

/** Runs in the page. Appends each stage of progress that is shown to `window.progress`. */
function recordProgress() {
  const observer = new MutationObserver(() => {
    const stage = document.querySelector(".progress strong")?.textContent;
    window.progress = [window.progress, stage].join();
  });
  observer.observe(document.body, { subtree: true, childList: true });
}

test("a new owner's journey", async ({ device, push }) => {
  const phone = await device();
  const { page, network } = phone;
  const codeField = page.getByLabel("Pairing code");
  const request = page.getByRole("region", { name: "Approval needed" });

  await test.step("the first visit downloads less than 150 kB", async () => {
    await page.goto(network.url);
    await expect(codeField).toBeVisible();
    await phone.untilServiceWorkerReady();
    expect(network.received).toBeLessThan(150_000);
    await phone.look("pair");
  });

  await test.step("a wrong pairing code is refused", async () => {
    await codeField.fill("AAAA-AAAA");
    await codeField.press("Enter");
    await expect(page.getByRole("alert")).toContainText("wrong, used or expired");
    await phone.look("pair-failed");
  });

  await test.step("a pairing code in lower case leads to the set-up", async () => {
    const { code } = JSON.parse(await cli("pair", "--json"));
    await codeField.fill(code.toLowerCase());
    await phone.button("Pair this device").click();
    await page.getByRole("radio", { name: /Codex/ }).check();
  });

  await test.step("creating an agent shows its progress", async () => {
    await page.getByLabel("API key").fill(process.env.MODEL_KEY);
    await phone.look("setup");
    await page.evaluate(recordProgress);
    await phone.button("Create the agent").click();
    await expect(page.getByText("Give codex a job")).toBeVisible();
    expect(await page.evaluate(() => window.progress)).toContain("Installing Codex");
    await phone.look("chat-empty");
  });

  const [chat] = await api("GET", "/api/v1/chats");

  await test.step("notifications are turned on", async () => {
    await phone.turnPushOn(push);
    await page.goBack();
  });

  await test.step("the chat shows that a turn has begun", async () => {
    await phone.say("CUE-write a note");
    await expect(phone.log.getByText(/Waking its computer|Working/)).toBeVisible();
    await phone.look("chat-waking");
  });

  await test.step("a request for approval is pushed to a phone that is away", async () => {
    await phone.setVisible(false);
    network.cut();
    await expect.poll(() => push.messages.at(-1)?.kind).toBe("needs_you");
    expect(push.messages.at(-1)).toMatchObject({ chat: chat.id, title: "CUE-write a note" });
  });

  await test.step("the request stays open while the sandbox sleeps", async () => {
    await cli("sleep", chat.sandbox);
    network.mend();
    await phone.setVisible(true);
    await expect(request).toContainText("note.txt");
    await expect(page.locator(".bar .state")).toContainText("Asleep");
    await expect(request.locator(".primary")).toBeEnabled();
    await phone.look("chat-codex-asking");
  });

  await test.step("the approved call runs", async () => {
    await request.locator(".primary").tap();
    await expect(phone.log).toContainText("The note is written.");
    expect(await execIn(chat.sandbox, "cat", "note.txt")).toBe("from-the-agent");
    await expect(phone.button("Stop")).toBeHidden();
  });

  await test.step("a message waits for the network", async () => {
    await cli("sleep", chat.sandbox);
    network.cut();
    await phone.say("CUE-again after a sleep");
    await expect(page.getByText("Waiting for the network", { exact: true })).toBeVisible();
  });

  await test.step("the message wakes the sandbox for a reply", async () => {
    network.mend();
    await expect(phone.log).toContainText(/Woke in [\d.]+ s.*Still here\./);
  });

  await test.step("each message was sent once", async () => {
    expect(await userMessagesOf(chat)).toEqual(["CUE-write a note", "CUE-again after a sleep"]);
    await phone.look("chat-codex");
  });
});
