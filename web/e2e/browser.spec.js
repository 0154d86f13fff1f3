// An agent that browses, and an owner who gives it a login, solves a puzzle for it and lets it pay.

import { api, cli, expect, test, untilIdle } from "./phone.js";

test("a login is entered, a browser is taken over by touch, and a card is approved", async ({
  device,
}) => {
  await api("POST", "/api/v1/agents", { name: "ada", harness: "shell", allow: ["*"] });
  const chat = await api("POST", "/api/v1/agents/ada/chats", {});
  const phone = await (await device()).pair();
  const stranger = await device();
  const { page } = phone;
  const answer = async (name) => {
    await expect(phone.button(name)).toHaveAttribute("aria-disabled", "false");
    await phone.button(name).click();
  };

  await phone.go("#/settings");
  await phone.link("Vault").click();
  await phone.button("New card").click();
  await page.getByLabel("Card number").fill("4242 4242 4242 4241");
  await page.getByLabel("Expiry").fill("03/29");
  await page.getByLabel("Security code").fill("737");
  await phone.button("Save").click();
  await expect(page.getByRole("alert")).toContainText("check its digits");
  await page.getByLabel("Card number").fill("4242 4242 4242 4242");
  await phone.button("Save").click();
  await phone.button("Import logins").click();
  const buffer = Buffer.from("name,url,username,password\nBank,https://bank.test,ada,x\nNote,,,\n");
  await page
    .getByLabel(/^File/)
    .setInputFiles({ name: "passwords.csv", mimeType: "text/csv", buffer });
  await phone.button("Import").click();
  await expect(page.getByRole("dialog")).toContainText(/1 added.*Row 3/);
  await phone.button("Close").click();
  await expect(phone.button(/Bank/)).toBeVisible();
  await phone.look("vault");

  await phone.go(`#/chat/${chat.id}`);
  await phone.say(
    "tools cloud_browser_scheduler acquire --wait 600; tools cloud_browser navigate shop.test/login --wait 600",
  );
  await expect(phone.button("Always let it act")).toBeVisible();
  await phone.look("browser-grant");
  await answer("Always let it act");
  await phone.say("tools vault request --url shop.test --reason '<b>For</b> the receipt'");
  const place = await phone.link("Enter your login for https://shop.test").getAttribute("href");
  await stranger.page.goto(`${stranger.network.url}/${place}`);
  await expect(stranger.page.getByRole("main")).toContainText(
    "ada asks for it: “<b>For</b> the receipt”",
  );
  await stranger.page.getByLabel("User name").fill("ada@mail.test");
  await stranger.page.getByLabel("Password").fill(process.env.PASSWORD);
  await stranger.look("vault-link");
  await stranger.button("Save").click();
  await expect(stranger.page.getByRole("status")).toContainText("Done");
  await stranger.page.reload();
  await expect(stranger.page.getByRole("alert")).toContainText("has been used");

  const tools = (...words) => cli("exec", chat.sandbox, "--", "tools", ...words, "--wait", "600");
  await tools("vault", "fill");
  await tools("cloud_browser", "navigate", "shop.test/captcha");
  const handedOver = tools("cloud_browser", "hand_over", "Please solve the puzzle");
  await phone.link("Take over the browser").click();
  const picture = page.getByAltText("The browser’s page");
  const width = () => picture.evaluate((image) => image.naturalWidth / image.naturalHeight);
  await expect.poll(width).toBeGreaterThan(1);
  await phone.look("live-watching");
  await phone.button("Take over").click();
  await expect.poll(width).toBeLessThan(1);
  const held = tools("cloud_browser", "read");

  const top = (await picture.boundingBox()).y;
  const fingers = await page.context().newCDPSession(page);
  const touch = (type, x, y) =>
    fingers.send("Input.dispatchTouchEvent", { type, touchPoints: x ? [{ x, y: top + y }] : [] });
  await Promise.all([
    touch("touchStart", 200, 500),
    touch("touchMove", 200, 400),
    touch("touchMove", 200, 300),
  ]);
  await touch("touchEnd");
  await touch("touchStart", 8, 185);
  // A finger that rests has grabbed what is under it.
  await page.evaluate(() => new Promise((done) => setTimeout(done, 700)));
  for (const x of [200, 365]) await touch("touchMove", x, 185);
  await touch("touchEnd");
  await page.touchscreen.tap(200, top + 60);
  const keyboard = page.getByLabel("Keyboard");
  await keyboard.pressSequentially("a slepy");
  await keyboard.fill("a sleepy müs");
  await phone.look("live-yours");
  await keyboard.press("Enter");
  await expect(page.getByLabel("Address")).toHaveValue("https://shop.test/seen");
  await phone.button("Hand back").click();
  expect(await handedOver).toContain("has handed the browser back");
  expect(await held).toContain("Thank you for [hidden]");

  await phone.link("Back").click();
  await phone.say(
    "tools cloud_browser navigate shop.test/checkout; tools vault fill --kind card --wait 600",
  );
  await answer("For this lease");
  await expect
    .poll(() => page.getByAltText("The page as it is now").evaluate((image) => image.naturalWidth))
    .toBe(1280);
  await expect(phone.link("Browser · default")).toBeVisible();
  await phone.look("browser-card");
  await answer("Fill the card");
  await untilIdle(chat);
  await tools("cloud_browser_scheduler", "release");

  await phone.go("#/browsers");
  await phone.button("Sign in yourself").click();
  await page.getByLabel(/^Profile/).fill("Mine");
  await phone.button("Open a browser").click();
  await expect(page.getByText("You are in control")).toBeVisible();
  await page.getByLabel("Address").fill("id.test/captcha");
  await page.getByLabel("Address").press("Enter");
  await expect(page.getByLabel("Address")).toHaveValue("https://id.test/captcha");
  await page.touchscreen.tap(200, top + 60);
  await phone.button("Done").click();
  await expect(page.getByRole("main")).toContainText("profile is saved");
  await phone.link("Back").click();
  await expect(phone.button(/mine/)).toContainText("id.test");
  await phone.look("browsers");
  await page.getByLabel(/shop\.test/).selectOption("read");
  await expect
    .poll(() => api("GET", "/api/v1/browser/grants"))
    .toEqual([{ agent: "ada", site: "shop.test", access: "read" }]);
});
