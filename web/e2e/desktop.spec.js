// An agent with a desktop, which its owner watches and then works by touch.

import { api, cli, expect, test } from "./phone.js";

test("a desktop is watched, tapped and typed into", async ({ device }) => {
  const phone = await (await device()).pair();
  const { page } = phone;
  await phone.go("#/setup");
  await page.getByRole("radio", { name: /No model/ }).check();
  await page.getByLabel("Give it a desktop").check();
  await phone.button("Create the agent").click();
  await phone.link("Desktop").click();
  await expect(page.getByRole("status").filter({ hasText: "Watching" })).toBeVisible();

  const [{ sandbox }] = await api("GET", "/api/v1/chats");
  const sh = (script) => cli("exec", sandbox, "--", "sh", "-c", script);
  const screen = page.getByRole("application").locator("canvas");
  const middle = () =>
    screen.evaluate((canvas) => [...canvas.getContext("2d").getImageData(700, 500, 1, 1).data]);
  await expect.poll(middle).toEqual([40, 64, 84, 255]);
  await sh("tools desktop launch 'xfce4-terminal --maximize'");
  await expect.poll(middle).toEqual([0, 0, 0, 255]);

  const before = await sh("xdotool getmouselocation --shell | head -2");
  await screen.tap({ position: { x: 50, y: 200 } });
  await expect(page.getByLabel("Keyboard")).toBeDisabled();
  expect(await sh("xdotool getmouselocation --shell | head -2")).toBe(before);

  await phone.button("Use it").click();
  await screen.tap({ position: { x: 100, y: 200 } });
  await expect.poll(() => sh("xdotool getmouselocation")).toMatch(/x:26\d /);
  await page.getByLabel("Keyboard").pressSequentially("nonsense");
  await phone.button("Ctrl").click();
  await page.getByLabel("Keyboard").pressSequentially("uecho 'Tapped €!' | tee typed");
  await page.getByLabel("Keyboard").press("Enter");
  await expect.poll(() => sh("cat typed; true")).toContain("Tapped €!");
  await phone.look("desktop");
  await phone.button("Zoom").click();
  await phone.look("desktop-zoomed");

  await phone.setVisible(false);
  await expect(page.getByRole("status").filter({ hasText: "Connecting…" })).toBeVisible();
  await cli("sleep", sandbox);
  await phone.setVisible(true);
  await expect(page.getByRole("status").filter({ hasText: "Shared" })).toBeVisible();

  await phone.go("#/settings");
  await page.locator(`a[href="#/desktop/${sandbox}"]`).click();
  await expect(screen).toBeVisible();
  await cli("rm", sandbox);
  await expect(page.getByRole("alert")).toContainText(/no sandbox|not found/i);
});
