// A chat's sandbox, the settings, and what a guest's page can do to the app.

import { api, cli, execIn, expect, getChat, test } from "./phone.js";

/** What each tab says of a sandbox that has never run. */
const EMPTY_TABS = {
  Usage: "No usage yet",
  Ports: "It is not awake",
  Network: "No traffic yet",
};

/**
 * Returns a page that tries to use the app's cookie, which a browser sends to every port of the
 * host. The page reports the outcome in its title.
 */
function pageThatUsesTheCookie(appUrl, sandbox) {
  return `<script>
    const app = ${JSON.stringify(appUrl)};
    const terminal = app.replace("http", "ws") + "/api/v1/sandboxes/${sandbox}/terminal";
    const socket = new WebSocket(terminal);
    const opened = new Promise((done) => {
      socket.onopen = socket.onerror = ({ type }) => done(type);
    });
    const options = { method: "POST", mode: "no-cors", credentials: "include" };
    const sent = fetch(app + "/api/v1/agents/shell/chats", options).catch(() => 0);
    Promise.all([opened, sent]).then(([how]) => {
      document.title = "socket " + how + ", cookies [" + document.cookie + "]";
    });
  </script>`;
}

async function checkEmptyTabs(phone, chat) {
  for (const [tab, words] of Object.entries(EMPTY_TABS)) {
    await test.step(`the ${tab} tab says that it is empty`, async () => {
      await phone.button(tab).tap();
      await expect(phone.page.getByText(words)).toBeVisible();
      await phone.look(`${tab.toLowerCase()}-empty`);
    });
  }

  await test.step("none of them wakes the sandbox", async () => {
    const { sandbox_state } = await getChat(chat);
    expect(sandbox_state).toBe("cold");
  });
}

/** Leaves the file `site/é.py` and the folder `site/empty` in the sandbox. */
async function checkTerminal(phone) {
  const { page, network } = phone;
  const terminal = page.locator(".xterm-rows");

  async function run(command) {
    await page.keyboard.insertText(command);
    await page.keyboard.press("Enter");
  }

  async function matchesOf(pattern) {
    const text = await terminal.textContent();
    return text.match(pattern);
  }

  await test.step("its code is loaded when it is opened", async () => {
    const loaded = page.waitForRequest(/Terminal.*\.js/);
    await phone.button("Terminal").tap();
    await loaded;
  });

  await test.step("it runs a command", async () => {
    await expect(terminal).toContainText("$");
    await run("KEPT=42; echo started$KEPT; sleep 600");
    await expect(terminal).toContainText("started42");
  });

  await test.step("the Ctrl button modifies the next key", async () => {
    await phone.button("Ctrl").tap();
    await page.keyboard.type("c");
    await expect(terminal).toContainText("^C");
  });

  await test.step("it reconnects after the network is cut", async () => {
    network.cut();
    await expect(page.getByText("Connecting…")).toBeVisible();
    await phone.look("terminal-cut");
    network.mend();
    await expect(page.getByText("Connecting…")).toBeHidden();
  });

  await test.step("a URL that the same shell prints becomes a link", async () => {
    await run('mkdir -p site/empty; echo "print($KEPT)" >site/é.py; echo https://login.test/$KEPT');
    await expect(phone.link("Open https://login.test/42")).toBeVisible();
  });

  await test.step("reconnecting has repeated no output", async () => {
    expect(await matchesOf(/started42/g)).toHaveLength(1);
  });

  await test.step("the Up button recalls the last command", async () => {
    await phone.button("Up").tap();
    await expect.poll(() => matchesOf(/mkdir/g)).toHaveLength(2);
    await phone.look("terminal");
  });

  await test.step("the Control C button interrupts", async () => {
    await phone.button("Control C").tap();
    await expect.poll(() => matchesOf(/\^C/g)).toHaveLength(2);
  });

  await test.step("a new shell is offered when the shell exits", async () => {
    await run("exit");
    await expect(phone.button("Open a new shell")).toBeVisible();
  });
}

/** Leaves the page of `pageThatUsesTheCookie` in the sandbox as `site/index.html`. */
async function checkFiles(phone, chat) {
  const { page, network } = phone;

  await test.step("a folder is listed", async () => {
    await phone.button("Files").tap();
    await phone.button(/^site/).tap();
    await expect(phone.button(/^é\.py/)).toBeVisible();
  });

  await test.step("a file is uploaded", async () => {
    const buffer = Buffer.from(pageThatUsesTheCookie(network.url, chat.sandbox));
    const picker = page.locator("input[type=file]");
    await picker.setInputFiles({ name: "index.html", mimeType: "text/html", buffer });
    await expect(phone.button(/^index\.html/)).toBeVisible();
    await phone.look("files");
  });

  await test.step("a file's text is shown", async () => {
    await phone.button(/^é\.py/).tap();
    await expect(page.getByRole("dialog")).toContainText("print(42)");
    await phone.look("files-viewer");
    await phone.button("Close").tap();
  });

  await test.step("a folder that has gone is reported", async () => {
    await execIn(chat.sandbox, "rmdir", "site/empty");
    await phone.button(/^empty/).tap();
    await expect(page.getByRole("alert")).toContainText("No such file");
    await phone.look("files-failed");
  });
}

async function serveSite(sandbox) {
  await cli("exec", "-d", sandbox, "--", "python3", "-m", "http.server", "-d", "site", "3000");
  await execIn(sandbox, "sh", "-c", "until curl -s localhost:3000; do sleep 0.2; done");
}

async function checkPorts(phone, chat) {
  const { page } = phone;

  await test.step("a listening port is listed", async () => {
    await serveSite(chat.sandbox);
    await phone.button("Ports").tap();
    await expect(page.getByRole("listitem")).toHaveText(["Port 3000Make a link"]);
  });

  await test.step("a link is made to the port", async () => {
    await page.getByRole("listitem").getByRole("button").tap();
    await expect(phone.link("Open")).toBeVisible();
    await phone.look("ports");
  });

  const preview = await test.step("a preview cannot use the app's cookie", async () => {
    const opened = page.context().waitForEvent("page");
    await phone.link("Open").tap();
    const preview = await opened;
    await expect(preview).toHaveTitle("socket error, cookies []");
    return preview;
  });

  await test.step("a preview on a port of its own cannot use the app's cookie", async () => {
    const url = await cli("preview", chat.sandbox, "3000", "--own-port");
    await preview.goto(url);
    await expect(preview).toHaveTitle("socket error, cookies []");
    await preview.close();
  });

  await test.step("withdrawing the app's link leaves the CLI's", async () => {
    await phone.button("Withdraw").tap();
    await expect(phone.link("Open")).toBeHidden();
    const left = await api("GET", `/api/v1/sandboxes/${chat.sandbox}/previews`);
    expect(left.map(({ madeBy }) => madeBy[0])).toEqual(["k"]);
  });

  await test.step("neither preview has started a chat", async () => {
    expect(await api("GET", "/api/v1/chats")).toHaveLength(1);
  });
}

async function checkNetwork(phone, chat) {
  const fetchThings = () => execIn(chat.sandbox, "curl", "-sS", "https://api.test/v1/things");

  await test.step("a refused host can be allowed", async () => {
    await phone.button("Network").tap();
    expect(await fetchThings()).toContain("may not reach");
    await expect(phone.button("Allow api.test")).toBeVisible();
    await phone.look("network-refused");
  });

  await test.step("an allowed host is reached", async () => {
    await phone.button("Allow api.test").tap();
    await expect(phone.button("Stop allowing api.test")).toBeVisible();
    expect(await fetchThings()).toBe("hello");
  });

  await test.step("the request is listed", async () => {
    await expect(phone.page.getByText("GET /v1/things · 200")).toBeVisible();
    await phone.look("network");
  });
}

test("a chat's box", async ({ pairedDevice }) => {
  const phone = await pairedDevice();
  const { page } = phone;

  await test.step("the list of chats starts empty", async () => {
    await expect(page.getByText("No chats yet")).toBeVisible();
    await phone.look("inbox-empty");
  });

  await test.step("a new chat links to its box", async () => {
    await phone.link("New chat").tap();
    await page.getByRole("radio", { name: /^shell/ }).check();
    await phone.button("Start the chat").tap();
    await phone.link("The box").tap();
  });

  const [chat] = await api("GET", "/api/v1/chats");
  await test.step("empty tabs", () => checkEmptyTabs(phone, chat));
  await test.step("terminal", () => checkTerminal(phone));
  await test.step("files", () => checkFiles(phone, chat));
  await test.step("ports", () => checkPorts(phone, chat));
  await test.step("network", () => checkNetwork(phone, chat));

  await test.step("usage is drawn", async () => {
    await phone.button("Usage").tap();
    await expect(page.getByRole("figure")).toHaveCount(3);
    await phone.look("usage");
  });

  await test.step("the sandbox is put to sleep", async () => {
    await phone.button("Put it to sleep").tap();
    await expect(page.locator(".bar .state")).toContainText("Asleep");
  });

  await test.step("the chat records the host that was allowed", async () => {
    await phone.link("Back").tap();
    await expect(phone.log.locator(".asked")).toHaveText("Let the sandbox reach api.test?Allowed");
  });

  await test.step("the chat asks about another host", async () => {
    await execIn(chat.sandbox, "curl", "-sS", "https://other.test/");
    await expect(phone.button("Allow once")).toBeEnabled();
    await phone.look("chat-network-request");
  });
});

test("the settings", async ({ device, pairedDevice }) => {
  const phone = await pairedDevice();
  const other = await device();
  const { page } = phone;

  await test.step("a URL is refused as a secret's host", async () => {
    await phone.go("#/settings");
    await phone.button("New secret").tap();
    await page.getByLabel("Name").fill("GITHUB_TOKEN");
    await page.getByLabel("Value").fill("a-dummy-value");
    await page.getByLabel("Hosts").fill("https://github.com");
    await phone.button("Save").tap();
    await expect(page.getByRole("alert")).toContainText("no scheme");
    await phone.look("secret-failed");
  });

  await test.step("a secret is saved", async () => {
    await page.getByLabel("Hosts").fill("github.com, api.github.com");
    await phone.button("Save").tap();
    await expect(phone.button(/^GITHUB_TOKEN/)).toBeVisible();
  });

  await test.step("changes to an agent are saved", async () => {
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
  });

  await test.step("another device pairs with a code", async () => {
    await phone.button("Pair another device").tap();
    const code = await page.locator(".code-input").textContent();
    await phone.look("invitation");
    await other.page.goto(other.network.url);
    await other.page.getByLabel("Pairing code").fill(code);
    await other.button("Pair this device").tap();
    await expect(other.link(/New chat/).first()).toBeVisible();
  });

  const devicesBefore = await api("GET", "/api/v1/devices");

  await test.step("every device is listed", async () => {
    await phone.button("Close").tap();
    await expect(phone.button("Sign out")).toHaveCount(devicesBefore.length);
    await phone.look("settings");
  });

  await test.step("the other device is signed out", async () => {
    await phone.button("Sign out").last().tap();
    await page.getByRole("dialog").getByRole("button", { name: "Sign out" }).tap();
    await expect(other.page.getByLabel("Pairing code")).toBeVisible();
  });

  await test.step("a paired device can decline a pairing link", async () => {
    const { url } = await api("POST", "/api/v1/pairings");
    await phone.go(new URL(url).hash);
    await expect(phone.link("Stay signed in")).toBeVisible();
    await phone.look("pair-again");
    await phone.link("Stay signed in").tap();
    await expect(phone.link(/New chat/).first()).toBeVisible();
    expect(await api("GET", "/api/v1/devices")).toHaveLength(devicesBefore.length - 1);
  });

  await test.step("a server that cannot be reached is reported", async () => {
    phone.network.cut();
    await phone.go("#/new");
    await expect(page.getByRole("alert")).toContainText("cannot be reached");
    await phone.look("new-chat-failed");
  });
});
