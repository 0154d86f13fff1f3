// A chat's sandbox, the settings, and what a guest's page can do to the app.

import { api, cli, expect, test } from "./phone.js";

test("the terminal, files, ports, network and usage of a box", async ({ device }) => {
  const phone = await (await device()).pair();
  const { page, network } = phone;
  await expect(page.getByText("No chats yet")).toBeVisible();
  await phone.look("inbox-empty");
  await phone.link("New chat").tap();
  await page.getByRole("radio", { name: /^shell/ }).check();
  await phone.button("Start the chat").tap();
  await phone.link("The box").tap();
  const [chat] = await api("GET", "/api/v1/chats");
  for (const [tab, words] of [
    ["Usage", "No usage yet"],
    ["Ports", "It is not awake"],
    ["Network", "No traffic yet"],
  ]) {
    await phone.button(tab).tap();
    await expect(page.getByText(words)).toBeVisible();
    await phone.look(`${tab.toLowerCase()}-empty`);
  }
  expect((await api("GET", `/api/v1/chats/${chat.id}`)).sandbox_state).toBe("cold");

  const loaded = page.waitForRequest(/Terminal.*\.js/);
  await phone.button("Terminal").tap();
  await loaded;
  const screen = page.locator(".xterm-rows");
  const run = async (command) => (
    await page.keyboard.insertText(command),
    page.keyboard.press("Enter")
  );
  await expect(screen).toContainText("$");
  await run("KEPT=42; echo started$KEPT; sleep 600");
  await expect(screen).toContainText("started42");
  await phone.button("Ctrl").tap();
  await page.keyboard.type("c");
  await expect(screen).toContainText("^C");
  network.cut();
  await expect(page.getByText("Connecting…")).toBeVisible();
  await phone.look("terminal-cut");
  network.mend();
  await expect(page.getByText("Connecting…")).toBeHidden();
  await run('mkdir -p site/empty; echo "print($KEPT)" >site/é.py; echo https://login.test/$KEPT');
  await expect(phone.link("Open https://login.test/42")).toBeVisible();
  expect((await screen.textContent()).match(/started42/g)).toHaveLength(1);
  await phone.button("Up").tap();
  await expect.poll(async () => (await screen.textContent()).match(/mkdir/g)).toHaveLength(2);
  await phone.look("terminal");
  await phone.button("Control C").tap();
  await expect.poll(async () => (await screen.textContent()).match(/\^C/g)).toHaveLength(2);
  await run("exit");
  await expect(phone.button("Open a new shell")).toBeVisible();

  // This page tries to use the app's cookie, which its browser sends to every port of the host.
  const attack = `<script>
    const app = ${JSON.stringify(network.url)}, options = { method: "POST", mode: "no-cors", credentials: "include" };
    const socket = new WebSocket(app.replace("http", "ws") + "/api/v1/sandboxes/${chat.sandbox}/terminal");
    const opened = new Promise((done) => (socket.onopen = socket.onerror = ({ type }) => done(type)));
    const sent = fetch(app + "/api/v1/agents/shell/chats", options).catch(() => 0);
    Promise.all([opened, sent]).then(([how]) => (document.title = "socket " + how + ", cookies [" + document.cookie + "]"));
  </script>`;
  await phone.button("Files").tap();
  await phone.button(/^site/).tap();
  await expect(phone.button(/^é\.py/)).toBeVisible();
  await page
    .locator("input[type=file]")
    .setInputFiles({ name: "index.html", mimeType: "text/html", buffer: Buffer.from(attack) });
  await expect(phone.button(/^index\.html/)).toBeVisible();
  await phone.look("files");
  await phone.button(/^é\.py/).tap();
  await expect(page.getByRole("dialog")).toContainText("print(42)");
  await phone.look("files-viewer");
  await phone.button("Close").tap();
  await cli("exec", chat.sandbox, "--", "rmdir", "site/empty");
  await phone.button(/^empty/).tap();
  await expect(page.getByRole("alert")).toContainText("No such file");
  await phone.look("files-failed");

  await cli("exec", "-d", chat.sandbox, "--", "python3", "-m", "http.server", "-d", "site", "3000");
  await cli(
    "exec",
    chat.sandbox,
    "--",
    "sh",
    "-c",
    "until curl -s localhost:3000; do sleep 0.2; done",
  );
  await phone.button("Ports").tap();
  await expect(page.getByRole("listitem")).toHaveText(["Port 3000Make a link"]);
  await page.getByRole("listitem").getByRole("button").tap();
  await expect(phone.link("Open")).toBeVisible();
  await phone.look("ports");
  const [preview] = await Promise.all([
    page.context().waitForEvent("page"),
    phone.link("Open").tap(),
  ]);
  await expect(preview).toHaveTitle("socket error, cookies []");
  await preview.goto(await cli("preview", chat.sandbox, "3000", "--own-port"));
  await expect(preview).toHaveTitle("socket error, cookies []");
  await preview.close();
  await phone.button("Withdraw").tap();
  await expect(phone.link("Open")).toBeHidden();
  const left = await api("GET", `/api/v1/sandboxes/${chat.sandbox}/previews`);
  expect(left.map(({ madeBy }) => madeBy[0])).toEqual(["k"]);
  expect(await api("GET", "/api/v1/chats")).toHaveLength(1);

  const fetchIt = () =>
    cli("exec", chat.sandbox, "--", "curl", "-sS", "https://api.test/v1/things");
  await phone.button("Network").tap();
  expect(await fetchIt()).toContain("may not reach");
  await expect(phone.button("Allow api.test")).toBeVisible();
  await phone.look("network-refused");
  await phone.button("Allow api.test").tap();
  await expect(phone.button("Stop allowing api.test")).toBeVisible();
  expect(await fetchIt()).toBe("hello");
  await expect(page.getByText("GET /v1/things · 200")).toBeVisible();
  await phone.look("network");

  await phone.button("Usage").tap();
  await expect(page.getByRole("figure")).toHaveCount(3);
  await phone.look("usage");
  await phone.button("Put it to sleep").tap();
  await expect(page.locator(".bar .state")).toContainText("Asleep");
  await phone.link("Back").tap();
  await expect(phone.log.locator(".asked")).toHaveText("Let the sandbox reach api.test?Allowed");
  await cli("exec", chat.sandbox, "--", "curl", "-sS", "https://other.test/");
  await expect(phone.button("Allow once")).toBeEnabled();
  await phone.look("chat-network-request");
});

test("secrets, agents and devices are managed in the settings", async ({ device }) => {
  const phone = await (await device()).pair();
  const other = await device();
  const { page } = phone;
  await phone.go("#/settings");
  await phone.button("New secret").tap();
  await page.getByLabel("Name").fill("GITHUB_TOKEN");
  await page.getByLabel("Value").fill("a-dummy-value");
  await page.getByLabel("Hosts").fill("https://github.com");
  await phone.button("Save").tap();
  await expect(page.getByRole("alert")).toContainText("no scheme");
  await phone.look("secret-failed");
  await page.getByLabel("Hosts").fill("github.com, api.github.com");
  await phone.button("Save").tap();
  await expect(phone.button(/^GITHUB_TOKEN/)).toBeVisible();

  await phone.button(/^coder/).tap();
  await page.getByLabel("Give it GITHUB_TOKEN").check();
  await page.getByLabel("Ask before it acts").uncheck();
  await page.getByLabel("May also reach").fill("packages\nGET docs.test/api");
  await phone.look("agent");
  await phone.button("Save for new chats").tap();
  await expect(phone.button(/^coder.*acts by itself/)).toBeVisible();
  expect(await api("GET", "/api/v1/agents/coder")).toMatchObject({
    secrets: ["GITHUB_TOKEN"],
    allow: ["@packages", "GET docs.test/api"],
  });

  await phone.button("Pair another device").tap();
  const code = await page.locator(".code-input").textContent();
  await phone.look("invitation");
  await other.page.goto(other.network.url);
  await other.page.getByLabel("Pairing code").fill(code);
  await other.button("Pair this device").tap();
  await expect(other.link(/New chat/).first()).toBeVisible();
  const before = (await api("GET", "/api/v1/devices")).length;
  await phone.button("Close").tap();
  await expect(phone.button("Sign out")).toHaveCount(before);
  await phone.look("settings");
  await phone.button("Sign out").last().tap();
  await page.getByRole("dialog").getByRole("button", { name: "Sign out" }).tap();
  await expect(other.page.getByLabel("Pairing code")).toBeVisible();

  await phone.go(new URL((await api("POST", "/api/v1/pairings")).url).hash);
  await expect(phone.link("Stay signed in")).toBeVisible();
  await phone.look("pair-again");
  await phone.link("Stay signed in").tap();
  await expect(phone.link(/New chat/).first()).toBeVisible();
  expect(await api("GET", "/api/v1/devices")).toHaveLength(before - 1);

  phone.network.cut();
  await phone.go("#/new");
  await expect(page.getByRole("alert")).toContainText("cannot be reached");
  await phone.look("new-chat-failed");
});
