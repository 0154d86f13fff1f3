// Chats with a harness that does what it is told. They share one sandbox, which saves a boot for
// each.

import { readFile } from "node:fs/promises";
import { DESKTOP, api, cli, eventsOf, expect, test, untilIdle } from "./phone.js";

let first;
test.beforeAll(async () => {
  first = await api("POST", "/api/v1/agents/coder/chats");
});

const tell = (chat, text) => api("POST", `/api/v1/chats/${chat.id}/messages`, { text });

async function open(phone, chat = first) {
  await phone.go(`#/chat/${chat.id}`);
  await expect(phone.box).toBeVisible();
  return chat;
}

const newChat = () => api("POST", "/api/v1/agents/coder/chats", { sandbox: first.sandbox });

test("a turn shows its plan, tools, diff, code and files, and an old chat opens with nothing woken", async ({
  device,
}) => {
  const phone = await (await device()).pair();
  const { page } = phone;
  await open(phone);
  await phone.say("Fix the flaky retry test, and show me what changed");
  await expect(page.getByRole("region", { name: "Approval needed" })).toContainText(
    "+    await clock.advance(DELAY)",
  );
  await expect(phone.button("Allow")).toBeEnabled();
  await phone.look("chat-asking");
  await phone.button("Allow").tap();
  await expect(phone.log.getByRole("table")).toContainText("200 of 200");
  await expect(page.locator(".plan")).toContainText("3 of 3");
  await expect(page.locator(".code .hljs-keyword").first()).toBeVisible();
  await expect(phone.button("Stop")).toBeHidden();
  await phone.look("chat");
  await expect(page.locator(".patch")).toHaveCount(0);
  await page.locator(".tool summary", { hasText: "Edit" }).tap();
  await expect(page.locator(".patch .removed")).toContainText("asyncio.sleep");
  await phone.look("chat-diff");
  const [download] = await Promise.all([
    page.waitForEvent("download"),
    phone.link("the report").tap(),
  ]);
  expect([download.suggestedFilename(), await readFile(await download.path(), "utf8")]).toEqual([
    "report é.html",
    "<script>alert(1)</script>",
  ]);

  // The harness sends each picture back.
  const photo = await page.evaluate(() => {
    const canvas = Object.assign(document.createElement("canvas"), { width: 4000, height: 3000 });
    Object.assign(canvas.getContext("2d"), { fillStyle: "#6a8caf" }).fillRect(0, 0, 4000, 3000);
    return canvas.toDataURL("image/jpeg").split(",")[1];
  });
  const picker = page.locator("input[type=file]");
  await picker.setInputFiles({
    name: "huge.zip",
    mimeType: "application/zip",
    buffer: Buffer.alloc(26 << 20),
  });
  await expect(page.getByRole("alert")).toContainText("over 25 MiB");
  await picker.setInputFiles([
    { name: "photo.jpg", mimeType: "image/jpeg", buffer: Buffer.from(photo, "base64") },
    { name: "my notes #1.txt", mimeType: "text/plain", buffer: Buffer.from("in the box") },
  ]);
  await expect(phone.button("Remove photo.jpg")).toBeVisible();
  await phone.look("chat-attaching");
  await phone.say("files");
  await expect(phone.log).toContainText("my notes #1.txt says in the box");
  await untilIdle(first);
  await cli("sleep", first.sandbox);
  await page.reload();
  await expect
    .poll(() => phone.log.locator("img").evaluateAll((all) => all.map((one) => one.naturalWidth)))
    .toEqual([2048, 2048]);
  await expect(page.locator(".bar .state")).toContainText("Asleep");
  await phone.look("chat-files");

  const desk = await (await device(DESKTOP)).pair();
  await desk.link(/Fix the flaky/).click();
  await expect(desk.log).toContainText("200 of 200");
  await desk.look("desktop");
  expect((await api("GET", `/api/v1/chats/${first.id}`)).sandbox_state).toBe("asleep");
});

test("one answer counts on every device, a typing thumb gives none, and an approval expires with its turn", async ({
  device,
}) => {
  const phone = await (await device()).pair();
  const desk = await (await device(DESKTOP)).pair();
  const chat = await newChat();
  await Promise.all([open(phone, chat), open(desk, chat)]);
  const yes = phone.button("Yes");

  // It goes on typing, and its thumb comes down on the button while it does.
  await phone.box.evaluate(
    (box) =>
      (window.typing = setInterval(
        () => box.dispatchEvent(new Event("input", { bubbles: true })),
        50,
      )),
  );
  await phone.box.focus();
  await tell(chat, "ask");
  await yes.tap({ force: true });
  await yes.hover({ force: true });
  await phone.page.mouse.down();
  await phone.page.evaluate(() => clearInterval(window.typing));
  await expect(yes).toBeEnabled();
  await phone.page.mouse.up();

  // The phone misses the desk's answer, and gives another.
  await expect(desk.button("No")).toBeEnabled();
  expect(await eventsOf(chat, "approval_resolved")).toEqual([]);
  await phone.page.route(/inbox|events/, (route) => route.abort());
  phone.network.cut();
  phone.network.mend();
  await desk.button("No").focus();
  await desk.page.keyboard.press("Enter");
  await expect(desk.log).toContainText("nope");
  const [late] = await Promise.all([phone.page.waitForResponse(/approvals/), yes.tap()]);
  expect(late.status()).toBe(409);
  await phone.page.unrouteAll();
  for (const { log } of [phone, desk])
    await expect(log.locator(".asked")).toHaveText("WriteRejected");

  await desk.box.fill("ask");
  await desk.box.press("Enter");
  await expect(yes).toBeVisible();
  await cli("exec", chat.sandbox, "--", "pkill", "-f", "harness.py");
  for (const one of [phone, desk]) {
    await expect(one.log.locator(".asked").last()).toHaveText("WriteExpired");
    await expect(one.button("Yes")).toBeHidden();
  }
  await phone.look("chat-failed");
});

test("a stream that is cut anywhere has no gap or repeat, and leaves a reader's view where it is", async ({
  device,
}) => {
  const phone = await (await device()).pair();
  const chat = await newChat();
  phone.network.cutEvery = 3001;
  await open(phone, chat);
  await phone.say("drip");
  await expect(phone.log.getByText("line 99", { exact: true })).toBeInViewport();
  const line = phone.log.getByText("line 40", { exact: true });
  await line.evaluate((element) => element.scrollIntoView());
  await expect(phone.button("Go to the latest")).toBeVisible();
  const before = await line.boundingBox();
  await phone.say("wait");
  await expect(phone.log.getByText("Queued")).toBeInViewport();
  await line.evaluate((element) => element.scrollIntoView());
  await expect(phone.button("Go to the latest")).toBeVisible();
  await cli("exec", chat.sandbox, "--", "touch", "go");
  await expect(phone.log).toContainText("waiting");
  expect(await line.boundingBox()).toEqual(before);
  expect(await phone.log.locator(".markdown").first().locator("p").allTextContents()).toEqual(
    Array.from({ length: 150 }, (_, n) => `line ${n}`),
  );
  expect(phone.network.lost).toBeGreaterThan(1);
  await phone.look("chat-scrolled");
  await phone.button("Go to the latest").tap();
  await phone.button("Stop").tap();
  await expect(phone.log.getByText("Stopped")).toBeInViewport();
});

test("a message that is typed offline is sent once, through a restart of the app and lost answers", async ({
  device,
}) => {
  const phone = await (await device()).pair();
  const chat = await api("POST", "/api/v1/agents/shell/chats", { sandbox: first.sandbox });
  const { page, network } = phone;
  await open(phone, chat);
  await phone.say("echo before");
  await expect(page.locator(".printed")).toHaveText("before");
  await page.evaluate(() => navigator.serviceWorker.ready);
  const stored = (key) =>
    new Promise((done) => {
      indexedDB.open("keyval-store").onsuccess = ({ target }) => {
        target.result.transaction("keyval").objectStore("keyval").getAll().onsuccess = (read) =>
          done(JSON.stringify(read.target.result).includes(key));
      };
    });
  for (const part of ["turn_ended", '"finished"'])
    await expect.poll(() => page.evaluate(stored, part)).toBe(true);

  network.cut();
  await phone.say("echo one >>sent");
  await phone.say("echo two >>sent; cat sent");
  await phone.box.fill("a draft");
  await page.reload();
  await expect(phone.log).toContainText(/before.*echo one.*Waiting for the network.*echo two/);
  await expect(phone.box).toHaveValue("a draft");
  await phone.look("chat-offline");
  network.loseAnswersTo = /^POST .*messages/;
  network.mend();
  await expect.poll(() => network.lost).toBeGreaterThan(1);
  network.loseAnswersTo = undefined;
  await expect(page.locator(".printed").last()).toHaveText("one\ntwo");
  await expect(page.locator(".bubble")).toHaveCount(3);
  expect(await eventsOf(chat, "user_message")).toHaveLength(3);
});

test("a turn in the background brings one push, and a visible app holds it back only while it is visible", async ({
  device,
  push,
}) => {
  const phone = await (await device()).pair();
  const chat = await newChat();
  const { page } = phone;
  const kinds = () => push.messages.map(({ kind }) => kind).join();
  await phone.turnPushOn(push);
  await phone.button("Send a test").tap();
  await expect.poll(kinds).toBe("test");
  await open(phone, chat);

  const read = page.waitForResponse((response) => response.request().method() === "PATCH");
  await phone.say("key");
  await read;
  await phone.setVisible(false);
  await tell(chat, "wait");
  await expect(phone.log).toContainText("waiting");
  await cli("chats", "cancel", chat.id);
  await untilIdle(chat);
  phone.network.cut();
  push.statuses.push(503);
  await tell(chat, "hostile");
  await expect.poll(kinds).toBe("test,finished");
  phone.network.mend();

  const worker = await page.context().newCDPSession(page);
  const registered = new Promise((done) =>
    worker.on(
      "ServiceWorker.workerRegistrationUpdated",
      ({ registrations }) => registrations[0] && done(registrations[0]),
    ),
  );
  await worker.send("ServiceWorker.enable");
  const { registrationId } = await registered;
  await worker.send("ServiceWorker.deliverPushMessage", {
    origin: phone.network.url,
    registrationId,
    data: JSON.stringify(push.messages[1]),
  });
  const shown = () =>
    page.evaluate(async () =>
      (await (await navigator.serviceWorker.ready).getNotifications()).map(({ title }) => title),
    );
  await expect.poll(shown).toEqual(["key"]);
  await phone.setVisible(true);
  await expect(phone.log).toContainText("the end");
  await expect.poll(shown).toEqual([]);

  // All of that was text, and none of it was fetched.
  await expect(phone.log).toContainText('<img src=x onerror="alert(1)">');
  expect(await phone.log.locator("a").evaluateAll((all) => all.map((one) => one.href))).toEqual([
    "https://pictures.test/leak.png",
    "https://fine.test/",
  ]);
  await expect(phone.log.locator("img, script, iframe, style")).toHaveCount(0);
  await phone.look("chat-hostile");

  await phone.link("Back").tap();
  await tell(chat, "crash");
  await expect(phone.link(/^key.*Failed.*Unread/)).toBeVisible();
  await phone.look("inbox");
  expect(kinds()).toBe("test,finished");
  await phone.setVisible(false);
  await expect.poll(kinds).toBe("test,finished,failed");

  push.statuses.push(410);
  await tell(chat, "key");
  await expect.poll(async () => (await api("GET", "/api/v1/devices")).at(-1).push).toBe(false);
});

test("a long chat opens at its end, goes back with no jump, and can be renamed, shared and deleted", async ({
  device,
}) => {
  const phone = await (await device()).pair();
  const chat = await newChat();
  const { page } = phone;
  // All of it is written while the phone is away, and a proxy answers for the server when it first
  // comes back.
  await open(phone, chat);
  await page.route(/inbox|events/, (route) => route.fulfill({ status: 404, body: "no backend" }));
  phone.network.cut();
  await tell(chat, "many 1200");
  await untilIdle(chat);
  await expect(page.getByText(/^Offline/).last()).toBeVisible();
  phone.network.mend();
  await page.route(/events\?after=\d{1,2}$/, (route) => route.abort());
  await page.unroute(/inbox|events/);
  await expect(phone.log.getByText("that was all")).toBeInViewport();
  const rows = page.locator(".row");
  const count = await rows.count();
  expect(count).toBeLessThan(100);
  const [row, top] = await rows
    .nth(2)
    .evaluate((one) => (one.scrollIntoView(), [one.textContent, one.getBoundingClientRect().top]));
  await expect.poll(() => rows.count()).toBeGreaterThan(count);
  await expect
    .poll(async () => Math.abs((await rows.filter({ hasText: row }).last().boundingBox()).y - top))
    .toBeLessThan(2);

  await phone.button("More").tap();
  await page.getByLabel("Title").fill("<b>Renamed</b>");
  await phone.look("chat-menu");
  await phone.button("Rename").tap();
  await expect(page.getByRole("heading", { name: "<b>Renamed</b>" })).toBeVisible();
  await phone.button("More").tap();
  await phone.link("New chat in this sandbox").tap();
  await expect(page.getByRole("combobox")).toHaveValue(first.sandbox);
  await phone.look("new-chat");
  await phone.button("Start the chat").tap();
  await expect(page.getByText("Give coder a job")).toBeVisible();
  expect((await api("GET", "/api/v1/chats"))[0].sandbox).toBe(first.sandbox);

  await open(phone, chat);
  await phone.button("More").tap();
  await phone.button("Delete chat").tap();
  await phone.look("chat-delete");
  await phone.button("Delete").tap();
  await expect(page.getByRole("heading", { name: "Chats" })).toBeVisible();
  await expect(phone.link(/Renamed/)).toHaveCount(0);
  await phone.go(`#/chat/${chat.id}`);
  await expect(page.getByText("There is no such chat")).toBeVisible();
  await api("GET", `/sandboxes/${first.sandbox}`);
});

test("an end user's chat is labelled, and its sandbox is not offered for a new chat", async ({
  device,
}) => {
  const headers = { "x-api-key": process.env.DORMOUSE_KEY, "dormouse-user": "ada" };
  const made = await fetch(`${process.env.DORMOUSE_URL}/api/v1/agents/shell/chats`, {
    method: "POST",
    headers,
  });
  const chat = await made.json();
  const phone = await (await device()).pair();

  await phone.go("#/");
  await expect(phone.page.locator(`a[href="#/chat/${chat.id}"]`)).toContainText("End user: ada");

  await phone.go("#/new");
  await phone.page.getByRole("radio", { name: /^shell/ }).check();
  await expect(phone.page.locator(`option[value="${chat.sandbox}"]`)).toHaveCount(0);

  await api("DELETE", "/api/v1/end-users/ada");
});
