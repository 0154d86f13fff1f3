// From the link that `up` prints to a pull request, over HTTPS, with Codex in the VM, a real Gitea
// and a scripted model.

import { api, expect, getChat, test } from "./phone.js";

const TASK = "CUE-fix add() gives the wrong answer";

/** Runs in the page. */
async function isSecureWithServiceWorker() {
  return isSecureContext && Boolean(await navigator.serviceWorker.ready);
}

async function watchesPullRequest(chat) {
  const { repository } = await getChat(chat);
  return repository.watch;
}

test("from a private repository to a pull request", async ({ device }) => {
  const phone = await device();
  const { page } = phone;
  const alert = page.getByRole("alert");
  const sheet = page.getByRole("dialog");
  const main = page.getByRole("main");

  await test.step("the link opens the app in a secure context", async () => {
    await page.goto(process.env.LINK);
    await page.getByRole("radio", { name: /Codex/ }).check();
    expect(await page.evaluate(isSecureWithServiceWorker)).toBe(true);
  });

  await test.step("an agent that starts with a repository asks for a forge", async () => {
    await page.getByLabel("API key").fill(process.env.MODEL_KEY);
    await page.getByLabel("Start with a git repository").check();
    await phone.button("Create the agent").click();
    await phone.button("Connect GitHub or another forge").click();
  });

  await test.step("the forge's address is not autocorrected", async () => {
    await sheet.getByLabel("Address").fill("git.test");
    await expect(sheet.getByLabel("Address")).toHaveAttribute("autocorrect", "off");
  });

  await test.step("a wrong token is reported", async () => {
    await sheet.getByLabel(/^Token/).fill("wrong");
    await phone.button("Connect").click();
    await expect(alert).toContainText("wrong, expired or revoked; make a new one");
    await phone.look("forge-failed");
  });

  await test.step("the right token lists the private repository", async () => {
    await sheet.getByLabel(/^Token/).fill(process.env.FORGE_TOKEN);
    await phone.button("Connect").click();
    await page.getByRole("combobox", { name: "Repository" }).selectOption("git.test/ada/app");
  });

  await test.step("a mistyped branch is reported", async () => {
    await page.getByLabel(/^Branch/).fill("mian");
    await page.getByLabel("Set-up script").fill("python3 -m missing");
    await phone.button("Start the chat").click();
    await expect(alert).toContainText("no branch mian; choose one that it has, such as main");
  });

  await test.step("the chat starts on a branch that exists", async () => {
    await page.getByLabel(/^Branch/).fill("main");
    await phone.look("new-repository");
    await phone.button("Start the chat").click();
  });

  await test.step("a set-up script that fails is reported", async () => {
    await phone.say(TASK);
    await expect(phone.log).toContainText(
      /set-up script ended with.*No module named missing.*Changes page/,
    );
    await phone.look("setup-failed");
  });

  await test.step("the set-up script is corrected", async () => {
    await phone.link("Changes").click();
    await phone.button("Set-up script").click();
    await sheet.getByLabel("Set-up script").fill("python3 -m compileall -q .");
    await phone.button("Save").click();
    await expect(sheet).toBeHidden();
    await main.getByRole("link", { name: "Back" }).click();
  });

  await test.step("the agent makes its fix once it is approved", async () => {
    await phone.say(TASK);
    const requests = page.getByRole("region", { name: "Approval needed" });
    await requests.filter({ hasText: "calc.py" }).locator(".primary").tap();
    await expect(phone.log).toContainText("Now it adds.");
    await phone.look("repository-chat");
  });

  await test.step("the changes are shown", async () => {
    await phone.link("Review the changes").click();
    await expect(page.locator(".patch .added")).toHaveText("+    return a + b");
    await phone.look("changes");
  });

  await test.step("a pull request is opened", async () => {
    await phone.button("Open pull request").click();
    await sheet.getByLabel("Title").fill("Fix add");
    await phone.button("Push and open it").click();
    const link = phone.link(/Pull request #1/);
    await expect(link).toHaveAttribute("href", "https://git.test/ada/app/pulls/1");
    await expect(phone.button(/pull request/)).toBeHidden();
    await phone.look("changes-open");
  });

  const [chat] = await api("GET", "/api/v1/chats");

  await test.step("watching the pull request is turned off", async () => {
    await page.getByLabel("Wake the agent").uncheck();
    await expect.poll(() => watchesPullRequest(chat)).toBe(false);
  });

  await test.step("a schedule is added", async () => {
    await phone.go(`#/chat/${chat.id}/automation`);
    await phone.button("New schedule").click();
    await sheet.getByLabel("Message").fill("Look for <b>new</b> issues");
    await sheet.getByLabel("When").selectOption("By a cron pattern");
    await sheet.getByLabel(/^Pattern/).fill("0 9 29 2 *");
    await phone.look("schedule");
    await phone.button("Add").click();
  });

  await test.step("a new webhook shows its URL and secret", async () => {
    await phone.button("New webhook").click();
    await sheet.getByLabel("Message").fill("The deploy has failed");
    await phone.button("Add").click();
    await expect(sheet).toContainText(/https:\/\/app.test\/hooks\/.*whsec_/);
    await phone.look("webhook");
    await phone.button("Close").click();
  });

  await test.step("the schedule and the webhook are listed", async () => {
    await expect(main).toContainText(
      /Look for <b>new<\/b> issues.*February.*The deploy has failed/,
    );
    await phone.look("automation");
  });

  await test.step("the settings list the forge", async () => {
    await phone.go("#/settings");
    await expect(main).toContainText(/git.test.*Awake sandboxes/);
  });
});
