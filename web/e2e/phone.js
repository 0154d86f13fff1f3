// A phone with the app, and the server's own API and CLI beside it.

import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { test as base, expect } from "@playwright/test";
import axe from "axe-core";
import { startPushService, startRelay } from "./network.js";

export const PHONE = {
  viewport: { width: 390, height: 844 },
  deviceScaleFactor: 2,
  isMobile: true,
  hasTouch: true,
};
export const DESKTOP = { viewport: { width: 1280, height: 800 } };
export { expect };

export async function api(method, path, body) {
  const headers = { "x-api-key": process.env.DORMOUSE_KEY };
  const response = await fetch(process.env.DORMOUSE_URL + path, {
    method,
    headers,
    body: JSON.stringify(body),
  });
  const text = await response.text();
  expect(response.ok, text).toBe(true);
  return text.startsWith("id: ")
    ? text.match(/^data: .*/gm).map((line) => JSON.parse(line.slice(6)))
    : text && JSON.parse(text);
}

export async function cli(...words) {
  return (await promisify(execFile)(process.env.DORMOUSE_PROGRAM, words)).stdout.trim();
}

export async function eventsOf(chat, type) {
  return ((await api("GET", `/api/v1/chats/${chat.id}/events?follow=false`)) || []).filter(
    (event) => event.type === type,
  );
}

export function untilIdle(chat) {
  return expect.poll(async () => (await api("GET", `/api/v1/chats/${chat.id}`)).waiting).toBe(0);
}

class Device {
  constructor(page, network) {
    Object.assign(this, { page, network });
  }

  button(name) {
    return this.page.getByRole("button", { name, exact: typeof name === "string" });
  }

  link(name) {
    return this.page.getByRole("link", { name });
  }

  get log() {
    return this.page.getByRole("log");
  }

  get box() {
    return this.page.getByRole("textbox", { name: "Message" });
  }

  async pair() {
    const { url } = await api("POST", "/api/v1/pairings");
    await this.page.goto(`${this.network.url}/${new URL(url).hash}`);
    await expect(this.page.locator(".panes")).toBeVisible();
    return this;
  }

  async go(place) {
    await this.page.evaluate((to) => (location.hash = to), place);
  }

  async say(text) {
    await this.box.fill(text);
    await this.button("Send").click();
    await expect(this.box).toHaveValue("");
  }

  /** A headless page is always visible, so it is told otherwise. */
  async setVisible(visible) {
    const told = this.page.waitForResponse((response) =>
      response.request().postData()?.includes(`"visible":${visible}`),
    );
    await this.page.evaluate((hidden) => {
      Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
      document.dispatchEvent(new Event("visibilitychange"));
    }, !visible);
    await told;
  }

  /** Only the browser's own call to its maker's push service is stood in for. */
  async turnPushOn(service) {
    await this.page.context().grantPermissions(["notifications"]);
    await this.page.exposeFunction(
      "subscribeWith",
      (key) => ((service.senderKey = key), service.subscription),
    );
    await this.page.evaluate(() => {
      PushManager.prototype.subscribe = async ({ applicationServerKey }) => {
        const subscription = await window.subscribeWith(applicationServerKey);
        return { toJSON: () => subscription };
      };
    });
    await this.go("#/settings");
    await this.button("Turn on").click();
    await expect(this.button("Turn off")).toBeVisible();
  }

  /** Checks the screen in both themes for faults of accessibility and for anything wider than it. */
  async look(name) {
    const [{ page }, folder] = [this, process.env.DORMOUSE_SCREENSHOTS];
    if (!(await page.evaluate(() => "axe" in window))) await page.evaluate(axe.source);
    for (const colorScheme of ["dark", "light"]) {
      await page.emulateMedia({ colorScheme, reducedMotion: "reduce" });
      if (folder) await page.screenshot({ path: `${folder}/${name}-${colorScheme}.png` });
      const runOnly =
        colorScheme === "dark" ? ["color-contrast"] : ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa"];
      const { violations } = await page.evaluate((options) => window.axe.run(options), {
        runOnly,
        resultTypes: ["violations"],
      });
      expect
        .soft(
          violations.map(({ id, nodes }) => `${id}: ${nodes[0].html}`),
          `${name}, ${colorScheme}`,
        )
        .toEqual([]);
    }
    const wide = await page
      .locator("html, .page, .rows, .bar, .sheet")
      .evaluateAll((all) =>
        all.filter((one) => one.scrollWidth > one.clientWidth + 1).map((one) => one.className),
      );
    expect.soft(wide, name).toEqual([]);
  }
}

export const test = base.extend({
  /** Makes devices, each with a network of its own. None may throw, break the content policy or ask another host. */
  device: async ({ browser }, use) => {
    const [made, faults] = [[], []];
    await use(async (kind = PHONE) => {
      const page = await (await browser.newContext(kind)).newPage();
      const network = process.env.SECURE_URL ? { url: process.env.SECURE_URL } : await startRelay();
      page.on("pageerror", (error) => faults.push(error.stack));
      page.on("dialog", (dialog) => faults.push(`a script ran: ${dialog.message()}`));
      page.on(
        "console",
        (line) => line.text().includes("Content Security Policy") && faults.push(line.text()),
      );
      page.on(
        "request",
        (request) => request.url().includes(network.url) || faults.push(request.url()),
      );
      return made[made.push(new Device(page, network)) - 1];
    });
    for (const { page, network } of made) await page.context().close().then(network.close);
    expect(faults).toEqual([]);
  },
  // eslint-disable-next-line no-empty-pattern
  push: async ({}, use) => {
    const service = await startPushService();
    await use(service);
    service.close();
  },
});
