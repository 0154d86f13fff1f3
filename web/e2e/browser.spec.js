// An agent that browses, and an owner who gives it a login, solves a puzzle for it and lets it pay.

import { api, execIn, expect, test, untilIdle } from "./phone.js";

/** An export of passwords, whose third row is not a login. */
const PASSWORDS_CSV = "name,url,username,password\nBank,https://bank.test,ada,x\nNote,,,\n";

/** Calls a tool from the chat's sandbox, as its agent would. */
function callTool(chat, ...words) {
  return execIn(chat.sandbox, "tools", ...words, "--wait", "600");
}

/** Answers a request for approval, once its button takes clicks. */
async function answer(phone, name) {
  await expect(phone.button(name)).toHaveAttribute("aria-disabled", "false");
  await phone.button(name).click();
}

/** The picture of a leased browser's page, which the owner can touch. */
class LiveView {
  constructor(page) {
    this.page = page;
    this.picture = page.getByAltText("The browser’s page");
  }

  aspectRatio() {
    return this.picture.evaluate((image) => image.naturalWidth / image.naturalHeight);
  }

  /** Finds the picture's top edge, from which the `y` of every later touch is measured. */
  async prepareForTouch() {
    const bounds = await this.picture.boundingBox();
    this.top = bounds.y;
    this.session = await this.page.context().newCDPSession(this.page);
  }

  touch(type, x, y) {
    const touchPoints = [{ x, y: this.top + y }];
    return this.session.send("Input.dispatchTouchEvent", { type, touchPoints });
  }

  liftFinger() {
    return this.session.send("Input.dispatchTouchEvent", { type: "touchEnd", touchPoints: [] });
  }

  /** Sends the touches at once, so that the finger never rests. */
  async swipeUp() {
    await Promise.all([
      this.touch("touchStart", 200, 500),
      this.touch("touchMove", 200, 400),
      this.touch("touchMove", 200, 300),
    ]);
    await this.liftFinger();
  }

  async dragSlider() {
    await this.touch("touchStart", 8, 185);
    // A finger that rests has grabbed what is under it.
    await this.page.evaluate(() => new Promise((done) => setTimeout(done, 700)));
    await this.touch("touchMove", 200, 185);
    await this.touch("touchMove", 365, 185);
    await this.liftFinger();
  }

  tapField() {
    return this.page.touchscreen.tap(200, this.top + 60);
  }
}

async function checkVault(phone) {
  const { page } = phone;

  await test.step("a mistyped card number is refused", async () => {
    await phone.go("#/settings");
    await phone.link("Vault").click();
    await phone.button("New card").click();
    await page.getByLabel("Card number").fill("4242 4242 4242 4241");
    await page.getByLabel("Expiry").fill("03/29");
    await page.getByLabel("Security code").fill("737");
    await phone.button("Save").click();
    await expect(page.getByRole("alert")).toContainText("check its digits");
  });

  await test.step("a card is saved", async () => {
    await page.getByLabel("Card number").fill("4242 4242 4242 4242");
    await phone.button("Save").click();
  });

  await test.step("an import names the row that it skipped", async () => {
    await phone.button("Import logins").click();
    const buffer = Buffer.from(PASSWORDS_CSV);
    const picker = page.getByLabel(/^File/);
    await picker.setInputFiles({ name: "passwords.csv", mimeType: "text/csv", buffer });
    await phone.button("Import").click();
    await expect(page.getByRole("dialog")).toContainText(/1 added.*Row 3/);
  });

  await test.step("an imported login is listed", async () => {
    await phone.button("Close").click();
    await expect(phone.button(/Bank/)).toBeVisible();
    await phone.look("vault");
  });
}

async function checkLoginLink(phone, unpaired) {
  const { page, network } = unpaired;

  await test.step("the link shows the agent's reason as text", async () => {
    await phone.say("tools vault request --url shop.test --reason '<b>For</b> the receipt'");
    const place = await phone.link("Enter your login for https://shop.test").getAttribute("href");
    await page.goto(`${network.url}/${place}`);
    await expect(page.getByRole("main")).toContainText("ada asks for it: “<b>For</b> the receipt”");
  });

  await test.step("a device that is not paired enters the login", async () => {
    await page.getByLabel("User name").fill("ada@mail.test");
    await page.getByLabel("Password").fill(process.env.PASSWORD);
    await unpaired.look("vault-link");
    await unpaired.button("Save").click();
    await expect(page.getByRole("status")).toContainText("Done");
  });

  await test.step("the link works only once", async () => {
    await page.reload();
    await expect(page.getByRole("alert")).toContainText("has been used");
  });
}

async function checkHandOver(phone, chat, view) {
  const { page } = phone;

  await test.step("the agent logs in and meets a puzzle", async () => {
    await callTool(chat, "vault", "fill");
    await callTool(chat, "cloud_browser", "navigate", "shop.test/captcha");
  });

  const pendingHandOver = callTool(chat, "cloud_browser", "hand_over", "Please solve the puzzle");

  await test.step("the owner watches the page at the agent's size", async () => {
    await phone.link("Take over the browser").click();
    await expect.poll(() => view.aspectRatio()).toBeGreaterThan(1);
    await phone.look("live-watching");
  });

  await test.step("taking over fits the page to the phone", async () => {
    await phone.button("Take over").click();
    await expect.poll(() => view.aspectRatio()).toBeLessThan(1);
  });

  const pendingRead = callTool(chat, "cloud_browser", "read");

  await test.step("the owner solves the puzzle by touch and keyboard", async () => {
    await view.prepareForTouch();
    await view.swipeUp();
    await view.dragSlider();
    await view.tapField();

    const keyboard = page.getByLabel("Keyboard");
    await keyboard.pressSequentially("a slepy");
    await keyboard.fill("a sleepy müs");
    await phone.look("live-yours");
    await keyboard.press("Enter");
    await expect(page.getByLabel("Address")).toHaveValue("https://shop.test/seen");
  });

  await test.step("the agent is told when the browser is handed back", async () => {
    await phone.button("Hand back").click();
    expect(await pendingHandOver).toContain("has handed the browser back");
  });

  await test.step("a read that had to wait hides what the owner typed", async () => {
    expect(await pendingRead).toContain("Thank you for [hidden]");
  });
}

async function checkPayment(phone, chat) {
  const picture = phone.page.getByAltText("The page as it is now");
  const pictureWidth = () => picture.evaluate((image) => image.naturalWidth);

  await test.step("a request for a card shows the page", async () => {
    await phone.link("Back").click();
    await phone.say(
      "tools cloud_browser navigate shop.test/checkout; tools vault fill --kind card --wait 600",
    );
    await answer(phone, "For this lease");
    await expect.poll(pictureWidth).toBe(1280);
  });

  await test.step("the chat links to its browser", async () => {
    await expect(phone.link("Browser · default")).toBeVisible();
    await phone.look("browser-card");
  });

  await test.step("the turn ends once the card is approved", async () => {
    await answer(phone, "Fill the card");
    await untilIdle(chat);
    await callTool(chat, "cloud_browser_scheduler", "release");
  });
}

async function checkOwnProfile(phone, view) {
  const { page } = phone;
  const address = page.getByLabel("Address");

  await test.step("the owner opens a browser", async () => {
    await phone.go("#/browsers");
    await phone.button("Sign in yourself").click();
    await page.getByLabel(/^Profile/).fill("Mine");
    await phone.button("Open a browser").click();
    await expect(page.getByText("You are in control")).toBeVisible();
  });

  await test.step("the browser goes to a typed address", async () => {
    await address.fill("id.test/captcha");
    await address.press("Enter");
    await expect(address).toHaveValue("https://id.test/captcha");
  });

  await test.step("the profile is saved with its site", async () => {
    await view.tapField();
    await phone.button("Done").click();
    await expect(page.getByRole("main")).toContainText("profile is saved");
    await phone.link("Back").click();
    await expect(phone.button(/mine/)).toContainText("id.test");
    await phone.look("browsers");
  });
}

test("an owner helps an agent to browse", async ({ device, pairedDevice }) => {
  await api("POST", "/api/v1/agents", { name: "ada", harness: "shell", allow: ["*"] });
  const chat = await api("POST", "/api/v1/agents/ada/chats", {});
  const phone = await pairedDevice();
  const unpaired = await device();
  const view = new LiveView(phone.page);

  await test.step("vault", () => checkVault(phone));

  await test.step("the agent asks before it uses a site", async () => {
    await phone.go(`#/chat/${chat.id}`);
    await phone.say(
      "tools cloud_browser_scheduler acquire --wait 600; " +
        "tools cloud_browser navigate shop.test/login --wait 600",
    );
    await expect(phone.button("Always let it act")).toBeVisible();
    await phone.look("browser-grant");
    await answer(phone, "Always let it act");
  });

  await test.step("link for a login", () => checkLoginLink(phone, unpaired));
  await test.step("hand-over", () => checkHandOver(phone, chat, view));
  await test.step("payment", () => checkPayment(phone, chat));
  await test.step("own profile", () => checkOwnProfile(phone, view));

  await test.step("a grant is narrowed to reading", async () => {
    const grants = () => api("GET", "/api/v1/browser/grants");
    await phone.page.getByLabel(/shop\.test/).selectOption("read");
    await expect.poll(grants).toEqual([{ agent: "ada", site: "shop.test", access: "read" }]);
  });
});
