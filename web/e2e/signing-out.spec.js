// A device that is signed out keeps nothing, and sends nothing that it had queued.

import { api, cli, expect, test, userMessagesOf } from "./phone.js";

/** Runs in the page. Returns the keys of all that it has stored. */
async function storedKeys() {
  const inDatabase = await new Promise((done) => {
    indexedDB.open("keyval-store").onsuccess = ({ target }) => {
      const store = target.result.transaction("keyval").objectStore("keyval");
      const request = store.getAllKeys();
      request.onsuccess = () => done(request.result);
    };
  });
  const inCaches = await caches.keys();
  return [...inDatabase, ...Object.keys(localStorage), ...inCaches];
}

/** Signs out the newest device, `phone`, while it is offline with a message queued and a draft. */
async function signOutWhileOffline(phone, chat) {
  await test.step("an offline device stores its queued message and its draft", async () => {
    await phone.go(`#/chat/${chat.id}`);
    await expect(phone.box).toBeVisible();
    await phone.untilServiceWorkerReady();
    phone.network.cut();
    await phone.say("echo queued");
    await phone.box.fill("a draft");
    await expect
      .poll(() => phone.page.evaluate(storedKeys))
      .toEqual(expect.arrayContaining(["session", "chats", "outbox", `draft/${chat.id}`]));
  });

  const devices = await api("GET", "/api/v1/devices");
  await cli("device", "rm", devices.at(-1).id);
}

test("a device that is told it is signed out", async ({ pairedDevice }) => {
  const chat = await api("POST", "/api/v1/agents/shell/chats", {});
  const phone = await pairedDevice();
  const { page, network } = phone;
  await signOutWhileOffline(phone, chat);

  await test.step("the app asks for a pairing code", async () => {
    network.mend();
    await expect(page.getByLabel("Pairing code")).toBeVisible();
  });

  await test.step("the app wipes what it has stored", async () => {
    await expect.poll(() => page.evaluate(storedKeys)).toEqual([]);
  });
});

test("a signed-out device that pairs again before it is told", async ({ pairedDevice }) => {
  const chat = await api("POST", "/api/v1/agents/shell/chats", {});
  const phone = await pairedDevice();
  const { page, network } = phone;
  await signOutWhileOffline(phone, chat);

  await test.step("another tab pairs, which changes the page's cookie", async () => {
    const { code } = await api("POST", "/api/v1/pairings");
    const paired = await page.request.post(`${process.env.DORMOUSE_URL}/api/v1/devices`, {
      data: { token: code, name: "Another tab" },
    });
    expect(paired.status()).toBe(201);
  });

  await test.step("the app restarts without its draft", async () => {
    network.mend();
    // The app starts once from what it had stored, and once more after wiping that.
    let starts = 0;
    page.on("framenavigated", () => starts++);
    await page.evaluate(() => {
      setTimeout(() => location.reload());
    });
    await expect.poll(() => starts).toBeGreaterThanOrEqual(2);
    await expect(phone.box).toHaveValue("");
  });

  await test.step("the queued message is never sent", async () => {
    await phone.say("echo after");
    await expect.poll(() => userMessagesOf(chat)).toEqual(["echo after"]);
  });
});
