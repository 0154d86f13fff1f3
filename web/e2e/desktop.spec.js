// An agent with a desktop, which its owner watches and then works by touch.

import { api, cli, execIn, expect, test } from "./phone.js";

const WALLPAPER_COLOUR = [40, 64, 84, 255];
const TERMINAL_COLOUR = [0, 0, 0, 255];

/** Runs in the page. Returns the red, green, blue and alpha of a pixel near the middle. */
function readMiddlePixel(canvas) {
  const pixel = canvas.getContext("2d").getImageData(700, 500, 1, 1);
  return [...pixel.data];
}

test("an agent's desktop", async ({ pairedDevice }) => {
  const phone = await pairedDevice();
  const { page } = phone;
  const canvas = page.getByRole("application").locator("canvas");
  const keyboard = page.getByLabel("Keyboard");
  const statusWith = (text) => page.getByRole("status").filter({ hasText: text });
  const middleColour = () => canvas.evaluate(readMiddlePixel);

  await test.step("a new agent's desktop opens for watching", async () => {
    await phone.go("#/setup");
    await page.getByRole("radio", { name: /No model/ }).check();
    await page.getByLabel("Give it a desktop").check();
    await phone.button("Create the agent").click();
    await phone.link("Desktop").click();
    await expect(statusWith("Watching")).toBeVisible();
  });

  const [{ sandbox }] = await api("GET", "/api/v1/chats");
  const sh = (script) => execIn(sandbox, "sh", "-c", script);

  await test.step("the picture follows the desktop", async () => {
    await expect.poll(middleColour).toEqual(WALLPAPER_COLOUR);
    await sh("tools desktop launch 'xfce4-terminal --maximize'");
    await expect.poll(middleColour).toEqual(TERMINAL_COLOUR);
  });

  await test.step("a watcher sends no input", async () => {
    const pointerPlace = () => sh("xdotool getmouselocation --shell | head -2");
    const before = await pointerPlace();
    await canvas.tap({ position: { x: 50, y: 200 } });
    await expect(keyboard).toBeDisabled();
    expect(await pointerPlace()).toBe(before);
  });

  await test.step("a tap moves the pointer once the owner uses the desktop", async () => {
    await phone.button("Use it").click();
    await canvas.tap({ position: { x: 100, y: 200 } });
    await expect.poll(() => sh("xdotool getmouselocation")).toMatch(/x:26\d /);
  });

  await test.step("typed keys reach the desktop", async () => {
    await keyboard.pressSequentially("nonsense");
    // With the "u" that follows, this clears the line.
    await phone.button("Ctrl").click();
    await keyboard.pressSequentially("uecho 'Tapped €!' | tee typed");
    await keyboard.press("Enter");
    await expect.poll(() => sh("cat typed; true")).toContain("Tapped €!");
    await phone.look("desktop");
  });

  await test.step("the picture is zoomed", async () => {
    await phone.button("Zoom").click();
    await phone.look("desktop-zoomed");
  });

  await test.step("a hidden app disconnects", async () => {
    await phone.setVisible(false);
    await expect(statusWith("Connecting…")).toBeVisible();
  });

  await test.step("the app reconnects to a desktop that has slept", async () => {
    await cli("sleep", sandbox);
    await phone.setVisible(true);
    await expect(statusWith("Shared")).toBeVisible();
  });

  await test.step("the settings link to the desktop", async () => {
    await phone.go("#/settings");
    await page.locator(`a[href="#/desktop/${sandbox}"]`).click();
    await expect(canvas).toBeVisible();
  });

  await test.step("a deleted sandbox is reported", async () => {
    await cli("rm", sandbox);
    await expect(page.getByRole("alert")).toContainText(/no sandbox|not found/i);
  });
});
