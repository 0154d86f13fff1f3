// A first visit that ends with an assistant, its tools and its task agents.

import { api, expect, test } from "./phone.js";

/** Returns a message that has the scripted model run a command. */
function cueToRun(command) {
  return `STEPS ${JSON.stringify([["run", { command }]])}`;
}

async function toolRules() {
  const agent = await api("GET", "/api/v1/agents/assistant");
  return agent.tools;
}

test("an assistant at work", async ({ pairedDevice }) => {
  const phone = await pairedDevice();
  const { page } = phone;
  const taskLink = page.getByRole("navigation", { name: "Task agents" }).getByRole("link");

  await test.step("the first visit offers an assistant", async () => {
    await expect(page.getByRole("radio", { name: /^Assistant/ })).toBeChecked();
    await page.getByLabel("API key").fill(process.env.MODEL_KEY);
    await phone.look("assistant-setup");
    await phone.button("Create the agent").click();
  });

  const chat = await test.step("the assistant answers without waking its sandbox", async () => {
    await phone.say("Hello");
    await expect(phone.log).toContainText("Heard: Hello");
    const [chat] = await api("GET", "/api/v1/chats");
    expect(chat.sandbox_state).toBe("cold");
    return chat;
  });

  await test.step("the settings offer a mail account", async () => {
    await phone.go("#/settings");
    await phone.button("Mail").click();
    await phone.look("assistant-mail");
    await phone.button("Close").click();
  });

  await test.step("a wrong key for an MCP server is reported", async () => {
    await phone.button("Another MCP server").click();
    await page.getByLabel(/^Name/).fill("Notes");
    await page.getByLabel("URL").fill("https://mcp.test/mcp");
    await page.getByLabel(/^Key/).fill("wrong");
    await phone.button("Connect").click();
    await expect(page.getByRole("alert")).toContainText("refuses the key");
  });

  await test.step("the right key connects the MCP server", async () => {
    await page.getByLabel(/^Key/).fill("mcp-key-123456");
    await phone.button("Connect").click();
    await expect(page.getByRole("dialog")).toContainText("connected, with 5 tools");
    await phone.button("Close").click();
    await phone.look("assistant-settings");
  });

  await test.step("a tool that sends asks first by default", async () => {
    await phone.go("#/tools/assistant");
    await expect(page.getByLabel("notes.send_note")).toHaveValue("ask");
  });

  await test.step("a changed rule is saved", async () => {
    await page.getByLabel("notes.whoami").selectOption("deny");
    await expect.poll(toolRules).toEqual({ "notes.whoami": "deny" });
    await phone.look("assistant-rules");
  });

  await test.step("the chat shows that its task agent needs the owner", async () => {
    await phone.go(`#/chat/${chat.id}`);
    const job = cueToRun("tools notes send_note --to Ada --text Lunch --wait 600");
    await phone.say(cueToRun(`tools agent_message start courier '${job}'`));
    await expect(taskLink).toHaveText("courier · Needs you");
    await phone.look("assistant-chat");
  });

  await test.step("the list of chats nests the task agent", async () => {
    await phone.go("#/");
    await expect(page.locator("li[aria-level='2']")).toContainText("courier");
    await phone.look("assistant-tree");
  });

  await test.step("the task agent's request shows its arguments", async () => {
    await phone.link(/courier/).click();
    await expect(page.getByLabel("Approval needed")).toContainText("to: Ada");
    await phone.look("assistant-approval");
  });

  await test.step("the task agent reports back once it is allowed", async () => {
    await phone.button("Allow once").click();
    await phone.link("Back").click();
    await expect(phone.log).toContainText("From the agent `courier`");
    await expect(taskLink).toHaveText("courier · Holding");
  });

  await test.step("the call is in the log of calls", async () => {
    await phone.go("#/calls");
    await page.getByText("notes.send_note").click();
    await expect(page.locator("details[open]")).toContainText("Lunch");
    await phone.look("assistant-calls");
  });
});
