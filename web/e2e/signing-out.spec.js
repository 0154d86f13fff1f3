// A device that is signed out keeps nothing, and sends nothing that it had queued.

import { api, cli, eventsOf, expect, test } from "./phone.js";

/** Runs in the page. Returns the keys of all that it has stored. */
async function storedKeys() {
  const inDatabase = await new Promise((done) => {
    indexedDB.open("keyval-store").onsuccess = ({ target }) => {
      target.result.transaction("keyval").objectStore("keyval").getAllKeys().onsuccess = (read) =>
        done(read.target.result);
    };
  });
  return [...inDatabase, ...Object.keys(localStorage), ...(await caches.keys())];
}

/** Returns a phone that was signed out while it was offline, with a message queued and a draft. */
async function signedOutOffline(device, chat) {
  const phone = await (await device()).pair();
  await phone.go(`#/chat/${chat.id}`);
  await expect(phone.box).toBeVisible();
  await phone.page.evaluate(() => navigator.serviceWorker.ready);
  phone.network.cut();
  await phone.say("echo queued");
  await phone.box.fill("a draft");
  await expect
    .poll(() => phone.page.evaluate(storedKeys))
    .toEqual(expect.arrayContaining(["session", "chats", "outbox", `draft/${chat.id}`]));
  await cli("device", "rm", (await api("GET", "/api/v1/devices")).at(-1).id);
  return phone;
}

test("a device that is told it is signed out wipes itself", async ({ device }) => {
  const phone = await signedOutOffline(device, await api("POST", "/api/v1/agents/shell/chats", {}));
  phone.network.mend();
  await expect(phone.page.getByLabel("Pairing code")).toBeVisible();
  await expect.poll(() => phone.page.evaluate(storedKeys)).toEqual([]);
});

test("a device that pairs again before it is told sends nothing that it had queued", async ({
  device,
}) => {
  const chat = await api("POST", "/api/v1/agents/shell/chats", {});
  const phone = await signedOutOffline(device, chat);
  // The cookie changes behind the page's back, as when another tab pairs.
  const { code } = await api("POST", "/api/v1/pairings");
  const paired = await phone.page.request.post(`${process.env.DORMOUSE_URL}/api/v1/devices`, {
    data: { token: code, name: "Another tab" },
  });
  expect(paired.status()).toBe(201);

  phone.network.mend();
  // The app starts once from what it had stored, and once more after wiping that.
  let starts = 0;
  phone.page.on("framenavigated", () => starts++);
  await phone.page.evaluate(() => void setTimeout(() => location.reload()));
  await expect.poll(() => starts).toBeGreaterThanOrEqual(2);
  await expect(phone.box).toHaveValue("");
  await phone.say("echo after");
  await expect
    .poll(async () => (await eventsOf(chat, "user_message")).map(({ text }) => text))
    .toEqual(["echo after"]);
});
