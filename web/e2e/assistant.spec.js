// A first visit that ends with an assistant, its tools and its task agents.

import { api, expect, test } from "./phone.js";

const run = (command) => `STEPS ${JSON.stringify([["run", { command }]])}`;

test("an assistant is made, is given a server, and has a task agent ask before it sends", async ({
  device,
}) => {
  const phone = await (await device()).pair();
  const { page } = phone;
  await expect(page.getByRole("radio", { name: /^Assistant/ })).toBeChecked();
  await page.getByLabel("API key").fill(process.env.MODEL_KEY);
  await phone.look("assistant-setup");
  await phone.button("Create the agent").click();
  await phone.say("Hello");
  await expect(phone.log).toContainText("Heard: Hello");
  const [chat] = await api("GET", "/api/v1/chats");
  expect(chat.sandbox_state).toBe("cold");

  await phone.go("#/settings");
  await phone.button("Mail").click();
  await phone.look("assistant-mail");
  await phone.button("Close").click();
  await phone.button("Another MCP server").click();
  await page.getByLabel(/^Name/).fill("Notes");
  await page.getByLabel("URL").fill("https://mcp.test/mcp");
  await page.getByLabel(/^Key/).fill("wrong");
  await phone.button("Connect").click();
  await expect(page.getByRole("alert")).toContainText("refuses the key");
  await page.getByLabel(/^Key/).fill("mcp-key-123456");
  await phone.button("Connect").click();
  await expect(page.getByRole("dialog")).toContainText("connected, with 5 tools");
  await phone.button("Close").click();
  await phone.look("assistant-settings");

  await phone.go("#/tools/assistant");
  await expect(page.getByLabel("notes.send_note")).toHaveValue("ask");
  await page.getByLabel("notes.whoami").selectOption("deny");
  await expect
    .poll(async () => (await api("GET", "/api/v1/agents/assistant")).tools)
    .toEqual({ "notes.whoami": "deny" });
  await phone.look("assistant-rules");

  await phone.go(`#/chat/${chat.id}`);
  const job = run("tools notes send_note --to Ada --text Lunch --wait 600");
  await phone.say(run(`tools agent_message start courier '${job}'`));
  const task = page.getByRole("navigation", { name: "Task agents" }).getByRole("link");
  await expect(task).toHaveText("courier · Needs you");
  await phone.look("assistant-chat");
  await phone.go("#/");
  await expect(page.locator("li[aria-level='2']")).toContainText("courier");
  await phone.look("assistant-tree");
  await phone.link(/courier/).click();
  await expect(page.getByLabel("Approval needed")).toContainText("to: Ada");
  await phone.look("assistant-approval");
  await phone.button("Allow once").click();
  await phone.link("Back").click();
  await expect(phone.log).toContainText("From the agent `courier`");
  await expect(task).toHaveText("courier · Holding");

  await phone.go("#/calls");
  await page.getByText("notes.send_note").click();
  await expect(page.locator("details[open]")).toContainText("Lunch");
  await phone.look("assistant-calls");
});
