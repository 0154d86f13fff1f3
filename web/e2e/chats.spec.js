// Chats with a harness that does what it is told. They share one sandbox, which saves a boot for
// each.

import { readFile } from "node:fs/promises";
import {
  DESKTOP,
  api,
  cli,
  eventsOf,
  execIn,
  expect,
  getChat,
  sendByApi,
  test,
  untilIdle,
} from "./phone.js";

/** Matches the URLs of the app's streams of events. */
const STREAMS = /inbox|events/;

/** The chat whose sandbox the others share. */
let firstChat;

test.beforeAll(async () => {
  firstChat = await api("POST", "/api/v1/agents/coder/chats");
});

function newChat(agent = "coder") {
  return api("POST", `/api/v1/agents/${agent}/chats`, { sandbox: firstChat.sandbox });
}

async function openChat(phone, chat) {
  await phone.go(`#/chat/${chat.id}`);
  await expect(phone.box).toBeVisible();
}

/** Runs in the page. Returns a JPEG of a camera's size, in base64. */
function drawPhoto() {
  const canvas = document.createElement("canvas");
  canvas.width = 4000;
  canvas.height = 3000;

  const context = canvas.getContext("2d");
  context.fillStyle = "#6a8caf";
  context.fillRect(0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg").split(",")[1];
}

function pictureWidths(phone) {
  const pictures = phone.log.locator("img");
  return pictures.evaluateAll((images) => images.map((image) => image.naturalWidth));
}

test("what a chat shows", async ({ pairedDevice }) => {
  const phone = await pairedDevice();
  const { page } = phone;
  const picker = page.locator("input[type=file]");
  await openChat(phone, firstChat);

  await test.step("a request for approval shows its diff", async () => {
    await phone.say("Fix the flaky retry test, and show me what changed");
    const request = page.getByRole("region", { name: "Approval needed" });
    await expect(request).toContainText("+    await clock.advance(DELAY)");
    await expect(phone.button("Allow")).toBeEnabled();
    await phone.look("chat-asking");
  });

  await test.step("the allowed turn answers with a table", async () => {
    await phone.button("Allow").tap();
    await expect(phone.log.getByRole("table")).toContainText("200 of 200");
  });

  await test.step("the plan shows its progress", async () => {
    await expect(page.locator(".plan")).toContainText("3 of 3");
  });

  await test.step("code is highlighted", async () => {
    await expect(page.locator(".code .hljs-keyword").first()).toBeVisible();
  });

  await test.step("a finished turn cannot be stopped", async () => {
    await expect(phone.button("Stop")).toBeHidden();
    await phone.look("chat");
  });

  await test.step("a tool's diff is drawn only when it is opened", async () => {
    await expect(page.locator(".patch")).toHaveCount(0);
    await page.locator(".tool summary", { hasText: "Edit" }).tap();
    await expect(page.locator(".patch .removed")).toContainText("asyncio.sleep");
    await phone.look("chat-diff");
  });

  await test.step("a linked file is downloaded", async () => {
    const started = page.waitForEvent("download");
    await phone.link("the report").tap();
    const download = await started;
    expect(download.suggestedFilename()).toBe("report é.html");
    const content = await readFile(await download.path(), "utf8");
    expect(content).toBe("<script>alert(1)</script>");
  });

  const photo = await page.evaluate(drawPhoto);

  await test.step("an attachment that is too large is refused", async () => {
    const buffer = Buffer.alloc(26 << 20);
    await picker.setInputFiles({ name: "huge.zip", mimeType: "application/zip", buffer });
    await expect(page.getByRole("alert")).toContainText("over 25 MiB");
  });

  await test.step("attachments reach the sandbox", async () => {
    await picker.setInputFiles([
      { name: "photo.jpg", mimeType: "image/jpeg", buffer: Buffer.from(photo, "base64") },
      { name: "my notes #1.txt", mimeType: "text/plain", buffer: Buffer.from("in the box") },
    ]);
    await expect(phone.button("Remove photo.jpg")).toBeVisible();
    await phone.look("chat-attaching");
    await phone.say("files");
    await expect(phone.log).toContainText("my notes #1.txt says in the box");
  });

  await test.step("the scaled photo is shown while the sandbox sleeps", async () => {
    await untilIdle(firstChat);
    await cli("sleep", firstChat.sandbox);
    await page.reload();
    // There are two, because the harness sends each picture back.
    await expect.poll(() => pictureWidths(phone)).toEqual([2048, 2048]);
    await expect(page.locator(".bar .state")).toContainText("Asleep");
    await phone.look("chat-files");
  });

  await test.step("another device opens the chat without waking its sandbox", async () => {
    const desktop = await pairedDevice(DESKTOP);
    await desktop.link(/Fix the flaky/).click();
    await expect(desktop.log).toContainText("200 of 200");
    await desktop.look("desktop");
    const { sandbox_state } = await getChat(firstChat);
    expect(sandbox_state).toBe("asleep");
  });
});

async function startTyping(phone) {
  await phone.box.evaluate((box) => {
    const type = () => box.dispatchEvent(new Event("input", { bubbles: true }));
    window.typing = setInterval(type, 50);
  });
  await phone.box.focus();
}

async function stopTyping(phone) {
  await phone.page.evaluate(() => clearInterval(window.typing));
}

test("approvals on two devices", async ({ pairedDevice }) => {
  const phone = await pairedDevice();
  const desktop = await pairedDevice(DESKTOP);
  const chat = await newChat();
  await Promise.all([openChat(phone, chat), openChat(desktop, chat)]);
  const yes = phone.button("Yes");

  await test.step("a press that begins while typing gives no answer", async () => {
    await startTyping(phone);
    await sendByApi(chat, "ask");
    await yes.tap({ force: true });

    // This press ends only after the button has been enabled.
    await yes.hover({ force: true });
    await phone.page.mouse.down();
    await stopTyping(phone);
    await expect(yes).toBeEnabled();
    await phone.page.mouse.up();

    await expect(desktop.button("No")).toBeEnabled();
    expect(await eventsOf(chat, "approval_resolved")).toEqual([]);
  });

  await test.step("the desktop answers by keyboard, unseen by the phone", async () => {
    await phone.page.route(STREAMS, (route) => route.abort());
    phone.network.cut();
    phone.network.mend();
    await desktop.button("No").focus();
    await desktop.page.keyboard.press("Enter");
    await expect(desktop.log).toContainText("nope");
  });

  await test.step("the phone's late answer is refused", async () => {
    const answered = phone.page.waitForResponse(/approvals/);
    await yes.tap();
    const response = await answered;
    expect(response.status()).toBe(409);
  });

  await test.step("both devices show the first answer", async () => {
    await phone.page.unrouteAll();
    for (const { log } of [phone, desktop]) {
      await expect(log.locator(".asked")).toHaveText("WriteRejected");
    }
  });

  await test.step("a request expires with its turn", async () => {
    await desktop.box.fill("ask");
    await desktop.box.press("Enter");
    await expect(yes).toBeVisible();
    await execIn(chat.sandbox, "pkill", "-f", "harness.py");
    for (const device of [phone, desktop]) {
      await expect(device.log.locator(".asked").last()).toHaveText("WriteExpired");
      await expect(device.button("Yes")).toBeHidden();
    }
    await phone.look("chat-failed");
  });
});

test("a stream that is cut again and again", async ({ pairedDevice }) => {
  const phone = await pairedDevice();
  const chat = await newChat();
  phone.network.cutEvery = 3001;
  await openChat(phone, chat);
  const earlierLine = phone.log.getByText("line 40", { exact: true });
  const goToLatest = phone.button("Go to the latest");

  async function scrollBack() {
    await earlierLine.evaluate((element) => element.scrollIntoView());
    await expect(goToLatest).toBeVisible();
  }

  await test.step("the view follows the answer", async () => {
    await phone.say("drip");
    await expect(phone.log.getByText("line 99", { exact: true })).toBeInViewport();
  });

  await test.step("scrolling back offers a way to the latest", scrollBack);
  const placeBefore = await earlierLine.boundingBox();

  await test.step("sending a message returns to the end", async () => {
    await phone.say("wait");
    await expect(phone.log.getByText("Queued")).toBeInViewport();
  });

  await test.step("new text leaves a reader's view where it is", async () => {
    await scrollBack();
    await execIn(chat.sandbox, "touch", "go");
    await expect(phone.log).toContainText("waiting");
    expect(await earlierLine.boundingBox()).toEqual(placeBefore);
  });

  await test.step("the answer has no gap or repeat", async () => {
    const paragraphs = phone.log.locator(".markdown").first().locator("p");
    const everyLine = Array.from({ length: 150 }, (_, number) => `line ${number}`);
    expect(await paragraphs.allTextContents()).toEqual(everyLine);
    expect(phone.network.lost).toBeGreaterThan(1);
    await phone.look("chat-scrolled");
  });

  await test.step("a running turn is stopped", async () => {
    await goToLatest.tap();
    await phone.button("Stop").tap();
    await expect(phone.log.getByText("Stopped")).toBeInViewport();
  });
});

/** Runs in the page. Returns whether any value in the app's database has this text. */
function hasStored(text) {
  return new Promise((done) => {
    indexedDB.open("keyval-store").onsuccess = ({ target }) => {
      const store = target.result.transaction("keyval").objectStore("keyval");
      const request = store.getAll();
      request.onsuccess = () => done(JSON.stringify(request.result).includes(text));
    };
  });
}

test("messages that are typed offline", async ({ pairedDevice }) => {
  const phone = await pairedDevice();
  const chat = await newChat("shell");
  const { page, network } = phone;
  await openChat(phone, chat);

  await test.step("a finished turn is stored on the device", async () => {
    await phone.say("echo before");
    await expect(page.locator(".printed")).toHaveText("before");
    await phone.untilServiceWorkerReady();
    for (const text of ["turn_ended", '"finished"']) {
      await expect.poll(() => page.evaluate(hasStored, text)).toBe(true);
    }
  });

  await test.step("queued messages and a draft survive a restart of the app", async () => {
    network.cut();
    await phone.say("echo one >>sent");
    await phone.say("echo two >>sent; cat sent");
    await phone.box.fill("a draft");
    await page.reload();
    await expect(phone.log).toContainText(/before.*echo one.*Waiting for the network.*echo two/);
    await expect(phone.box).toHaveValue("a draft");
    await phone.look("chat-offline");
  });

  await test.step("a message is sent again if its response is lost", async () => {
    network.loseAnswersTo = /^POST .*messages/;
    network.mend();
    await expect.poll(() => network.lost).toBeGreaterThan(1);
    network.loseAnswersTo = undefined;
  });

  await test.step("each message runs once, in order", async () => {
    await expect(page.locator(".printed").last()).toHaveText("one\ntwo");
    await expect(page.locator(".bubble")).toHaveCount(3);
    expect(await eventsOf(chat, "user_message")).toHaveLength(3);
  });
});

/** Hands a push to the app's service worker, as the browser's own push service would. */
async function deliverPush({ page, network }, message) {
  const session = await page.context().newCDPSession(page);
  const registered = new Promise((done) => {
    session.on("ServiceWorker.workerRegistrationUpdated", ({ registrations }) => {
      if (registrations[0]) done(registrations[0]);
    });
  });
  await session.send("ServiceWorker.enable");
  const { registrationId } = await registered;

  await session.send("ServiceWorker.deliverPushMessage", {
    origin: network.url,
    registrationId,
    data: JSON.stringify(message),
  });
}

function notificationTitles(page) {
  return page.evaluate(async () => {
    const registration = await navigator.serviceWorker.ready;
    const notifications = await registration.getNotifications();
    return notifications.map(({ title }) => title);
  });
}

async function newestDeviceIsSubscribed() {
  const devices = await api("GET", "/api/v1/devices");
  return devices.at(-1).push;
}

test("push notifications", async ({ pairedDevice, push }) => {
  const phone = await pairedDevice();
  const chat = await newChat();
  const { page, network } = phone;
  const pushedKinds = () => push.messages.map(({ kind }) => kind).join();

  await test.step("a test push arrives", async () => {
    await phone.turnPushOn(push);
    await phone.button("Send a test").tap();
    await expect.poll(pushedKinds).toBe("test");
  });

  await test.step("a turn that the owner watches is marked as read", async () => {
    await openChat(phone, chat);
    const markedRead = page.waitForResponse((response) => response.request().method() === "PATCH");
    await phone.say("key");
    await markedRead;
  });

  await test.step("a turn is cancelled while the app is hidden", async () => {
    await phone.setVisible(false);
    await sendByApi(chat, "wait");
    await expect(phone.log).toContainText("waiting");
    await cli("chats", "cancel", chat.id);
    await untilIdle(chat);
  });

  await test.step("only a turn that ends unseen is pushed, through a busy service", async () => {
    network.cut();
    push.statuses.push(503);
    await sendByApi(chat, "hostile");
    await expect.poll(pushedKinds).toBe("test,finished");
    network.mend();
  });

  await test.step("a push is shown under the chat's title", async () => {
    await deliverPush(phone, push.messages[1]);
    await expect.poll(() => notificationTitles(page)).toEqual(["key"]);
  });

  await test.step("reading the chat closes its notification", async () => {
    await phone.setVisible(true);
    await expect(phone.log).toContainText("the end");
    await expect.poll(() => notificationTitles(page)).toEqual([]);
  });

  await test.step("an agent's markup stays text", async () => {
    await expect(phone.log).toContainText('<img src=x onerror="alert(1)">');
    const links = phone.log.locator("a");
    const targets = await links.evaluateAll((anchors) => anchors.map((anchor) => anchor.href));
    expect(targets).toEqual(["https://pictures.test/leak.png", "https://fine.test/"]);
    await expect(phone.log.locator("img, script, iframe, style")).toHaveCount(0);
    await phone.look("chat-hostile");
  });

  await test.step("the list of chats marks a failed turn as unread", async () => {
    await phone.link("Back").tap();
    await sendByApi(chat, "crash");
    await expect(phone.link(/^key.*Failed.*Unread/)).toBeVisible();
    await phone.look("inbox");
  });

  await test.step("a push is held back only while the app is visible", async () => {
    expect(pushedKinds()).toBe("test,finished");
    await phone.setVisible(false);
    await expect.poll(pushedKinds).toBe("test,finished,failed");
  });

  await test.step("a subscription that has expired is dropped", async () => {
    push.statuses.push(410);
    await sendByApi(chat, "key");
    await expect.poll(newestDeviceIsSubscribed).toBe(false);
  });
});

/** Runs in the page. Scrolls to a row, and returns its text and place before anything else runs. */
function scrollToRow(row) {
  row.scrollIntoView();
  return { text: row.textContent, top: row.getBoundingClientRect().top };
}

test("a long chat", async ({ pairedDevice }) => {
  const phone = await pairedDevice();
  const chat = await newChat();
  const { page, network } = phone;
  const rows = page.locator(".row");
  await openChat(phone, chat);

  await test.step("the app is offline while the chat is written", async () => {
    // A proxy answers for the server when the phone first comes back.
    await page.route(STREAMS, (route) => route.fulfill({ status: 404, body: "no backend" }));
    network.cut();
    await sendByApi(chat, "many 1200");
    await untilIdle(chat);
    await expect(page.getByText(/^Offline/).last()).toBeVisible();
  });

  await test.step("the app skips to the chat's end when it is back", async () => {
    network.mend();
    await page.route(/events\?after=\d{1,2}$/, (route) => route.abort());
    await page.unroute(STREAMS);
    await expect(phone.log.getByText("that was all")).toBeInViewport();
  });

  const rowsAtFirst = await rows.count();

  await test.step("only the last rows are drawn", () => {
    expect(rowsAtFirst).toBeLessThan(100);
  });

  await test.step("earlier rows load with no jump", async () => {
    const before = await rows.nth(2).evaluate(scrollToRow);
    const distanceMoved = async () => {
      const bounds = await rows.filter({ hasText: before.text }).last().boundingBox();
      return Math.abs(bounds.y - before.top);
    };
    await expect.poll(() => rows.count()).toBeGreaterThan(rowsAtFirst);
    await expect.poll(distanceMoved).toBeLessThan(2);
  });

  await test.step("the chat is renamed", async () => {
    await phone.button("More").tap();
    await page.getByLabel("Title").fill("<b>Renamed</b>");
    await phone.look("chat-menu");
    await phone.button("Rename").tap();
    await expect(page.getByRole("heading", { name: "<b>Renamed</b>" })).toBeVisible();
  });

  await test.step("a new chat shares its sandbox", async () => {
    await phone.button("More").tap();
    await phone.link("New chat in this sandbox").tap();
    await expect(page.getByRole("combobox")).toHaveValue(firstChat.sandbox);
    await phone.look("new-chat");
    await phone.button("Start the chat").tap();
    await expect(page.getByText("Give coder a job")).toBeVisible();
    const [newest] = await api("GET", "/api/v1/chats");
    expect(newest.sandbox).toBe(firstChat.sandbox);
  });

  await test.step("the chat is deleted", async () => {
    await openChat(phone, chat);
    await phone.button("More").tap();
    await phone.button("Delete chat").tap();
    await phone.look("chat-delete");
    await phone.button("Delete").tap();
    await expect(page.getByRole("heading", { name: "Chats" })).toBeVisible();
    await expect(phone.link(/Renamed/)).toHaveCount(0);
  });

  await test.step("a link to the deleted chat says that it is gone", async () => {
    await phone.go(`#/chat/${chat.id}`);
    await expect(page.getByText("There is no such chat")).toBeVisible();
  });

  await test.step("the shared sandbox is kept", async () => {
    await api("GET", `/sandboxes/${firstChat.sandbox}`);
  });
});

async function newEndUsersChat(endUser) {
  const headers = { "x-api-key": process.env.DORMOUSE_KEY, "dormouse-user": endUser };
  const url = `${process.env.DORMOUSE_URL}/api/v1/agents/shell/chats`;
  const response = await fetch(url, { method: "POST", headers });
  return response.json();
}

test("an end user's chat", async ({ pairedDevice }) => {
  const chat = await newEndUsersChat("ada");
  const phone = await pairedDevice();
  const { page } = phone;

  await test.step("the list of chats names the end user", async () => {
    await phone.go("#/");
    await expect(page.locator(`a[href="#/chat/${chat.id}"]`)).toContainText("End user: ada");
  });

  await test.step("its sandbox is not offered for a new chat", async () => {
    await phone.go("#/new");
    await page.getByRole("radio", { name: /^shell/ }).check();
    await expect(page.locator(`option[value="${chat.sandbox}"]`)).toHaveCount(0);
  });

  await api("DELETE", "/api/v1/end-users/ada");
});
