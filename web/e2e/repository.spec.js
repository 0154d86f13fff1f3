// From the link that `up` prints to a pull request, over HTTPS, with Codex in the VM, a real Gitea
// and a scripted model.

import { api, expect, test } from "./phone.js";

test("an owner has an agent fix a private repository, and opens the pull request", async ({
  device,
}) => {
  const phone = await device();
  const { page } = phone;
  const alert = page.getByRole("alert");
  const sheet = page.getByRole("dialog");
  await page.goto(process.env.LINK);
  await page.getByRole("radio", { name: /Codex/ }).check();
  expect(
    await page.evaluate(() => isSecureContext && navigator.serviceWorker.ready.then(Boolean)),
  ).toBe(true);
  await page.getByLabel("API key").fill(process.env.MODEL_KEY);
  await page.getByLabel("Start with a git repository").check();
  await phone.button("Create the agent").click();

  await phone.button("Connect GitHub or another forge").click();
  await sheet.getByLabel("Address").fill("git.test");
  await expect(sheet.getByLabel("Address")).toHaveAttribute("autocorrect", "off");
  await sheet.getByLabel(/^Token/).fill("wrong");
  await phone.button("Connect").click();
  await expect(alert).toContainText("wrong, expired or revoked; make a new one");
  await phone.look("forge-failed");
  await sheet.getByLabel(/^Token/).fill(process.env.FORGE_TOKEN);
  await phone.button("Connect").click();

  await page.getByRole("combobox", { name: "Repository" }).selectOption("git.test/ada/app");
  await page.getByLabel(/^Branch/).fill("mian");
  await page.getByLabel("Set-up script").fill("python3 -m missing");
  await phone.button("Start the chat").click();
  await expect(alert).toContainText("no branch mian; choose one that it has, such as main");
  await page.getByLabel(/^Branch/).fill("main");
  await phone.look("new-repository");
  await phone.button("Start the chat").click();

  await phone.say("CUE-fix add() gives the wrong answer");
  await expect(phone.log).toContainText(
    /set-up script ended with.*No module named missing.*Changes page/,
  );
  await phone.look("setup-failed");
  await phone.link("Changes").click();
  await phone.button("Set-up script").click();
  await sheet.getByLabel("Set-up script").fill("python3 -m compileall -q .");
  await phone.button("Save").click();
  await expect(sheet).toBeHidden();
  await page.getByRole("main").getByRole("link", { name: "Back" }).click();
  await phone.say("CUE-fix add() gives the wrong answer");
  await page
    .getByRole("region", { name: "Approval needed" })
    .filter({ hasText: "calc.py" })
    .locator(".primary")
    .tap();
  await expect(phone.log).toContainText("Now it adds.");
  await phone.look("repository-chat");

  await phone.link("Review the changes").click();
  await expect(page.locator(".patch .added")).toHaveText("+    return a + b");
  await phone.look("changes");
  await phone.button("Open pull request").click();
  await sheet.getByLabel("Title").fill("Fix add");
  await phone.button("Push and open it").click();
  await expect(phone.link(/Pull request #1/)).toHaveAttribute(
    "href",
    "https://git.test/ada/app/pulls/1",
  );
  await expect(phone.button(/pull request/)).toBeHidden();
  await phone.look("changes-open");

  const [chat] = await api("GET", "/api/v1/chats");
  await page.getByLabel("Wake the agent").uncheck();
  await expect
    .poll(async () => (await api("GET", `/api/v1/chats/${chat.id}`)).repository.watch)
    .toBe(false);
  await phone.go(`#/chat/${chat.id}/automation`);
  await phone.button("New schedule").click();
  await sheet.getByLabel("Message").fill("Look for <b>new</b> issues");
  await sheet.getByLabel("When").selectOption("By a cron pattern");
  await sheet.getByLabel(/^Pattern/).fill("0 9 29 2 *");
  await phone.look("schedule");
  await phone.button("Add").click();
  await phone.button("New webhook").click();
  await sheet.getByLabel("Message").fill("The deploy has failed");
  await phone.button("Add").click();
  await expect(sheet).toContainText(/https:\/\/app.test\/hooks\/.*whsec_/);
  await phone.look("webhook");
  await phone.button("Close").click();
  await expect(page.getByRole("main")).toContainText(
    /Look for <b>new<\/b> issues.*February.*The deploy has failed/,
  );
  await phone.look("automation");
  await phone.go("#/settings");
  await expect(page.getByRole("main")).toContainText(/git.test.*Awake sandboxes/);
});
