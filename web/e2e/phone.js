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

/** Calls the API with the owner's key. A stream of events is returned as a list. */
export async function api(method, path, body) {
  const headers = { "x-api-key": process.env.DORMOUSE_KEY };
  const response = await fetch(process.env.DORMOUSE_URL + path, {
    method,
    headers,
    body: JSON.stringify(body),
  });
  const text = await response.text();
  expect(response.ok, text).toBe(true);

  const isEventStream = text.startsWith("id: ");
  if (!isEventStream) return text && JSON.parse(text);
  return text.match(/^data: .*/gm).map((line) => JSON.parse(line.slice("data: ".length)));
}

export async function cli(...args) {
  const { stdout } = await promisify(execFile)(process.env.DORMOUSE_PROGRAM, args);
  return stdout.trim();
}

/** Runs a command in a sandbox, and returns what it printed. */
export function execIn(sandbox, ...command) {
  return cli("exec", sandbox, "--", ...command);
}

/** Returns a chat as the server describes it now. */
export function getChat(chat) {
  return api("GET", `/api/v1/chats/${chat.id}`);
}

/** Sends a message through the API, so that no device takes part. */
export function sendByApi(chat, text) {
  return api("POST", `/api/v1/chats/${chat.id}/messages`, { text });
}

export async function eventsOf(chat, type) {
  const events = await api("GET", `/api/v1/chats/${chat.id}/events?follow=false`);
  return (events || []).filter((event) => event.type === type);
}

export async function userMessagesOf(chat) {
  const events = await eventsOf(chat, "user_message");
  return events.map(({ text }) => text);
}

export function untilIdle(chat) {
  const waitingTurns = async () => {
    const { waiting } = await getChat(chat);
    return waiting;
  };
  return expect.poll(waitingTurns).toBe(0);
}

/** The axe rules for each theme. Only the colours differ, so one theme is checked for the rest. */
const AXE_RULES = {
  dark: ["color-contrast"],
  light: ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa"],
};

class Device {
  constructor(page, network) {
    this.page = page;
    this.network = network;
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

  async untilServiceWorkerReady() {
    await this.page.evaluate(() => navigator.serviceWorker.ready);
  }

  /** Fakes the page's visibility, since a headless page is always visible. */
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

  /** Turns notifications on. Only the browser's call to its vendor's push service is faked. */
  async turnPushOn(service) {
    await this.page.context().grantPermissions(["notifications"]);
    await this.page.exposeFunction("subscribeWith", (key) => {
      service.senderKey = key;
      return service.subscription;
    });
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

  /** Checks the screen, in both themes, for faults of accessibility and for overflow. */
  async look(name) {
    const { page } = this;
    const folder = process.env.DORMOUSE_SCREENSHOTS;
    const hasAxe = await page.evaluate(() => "axe" in window);
    if (!hasAxe) await page.evaluate(axe.source);

    for (const [colorScheme, runOnly] of Object.entries(AXE_RULES)) {
      await page.emulateMedia({ colorScheme, reducedMotion: "reduce" });
      if (folder) await page.screenshot({ path: `${folder}/${name}-${colorScheme}.png` });

      const axeOptions = { runOnly, resultTypes: ["violations"] };
      const { violations } = await page.evaluate((options) => window.axe.run(options), axeOptions);
      const faults = violations.map(({ id, nodes }) => `${id}: ${nodes[0].html}`);
      expect.soft(faults, `${name}, ${colorScheme}`).toEqual([]);
    }

    const containers = page.locator("html, .page, .rows, .bar, .sheet");
    const overflowing = await containers.evaluateAll((elements) =>
      elements
        .filter((element) => element.scrollWidth > element.clientWidth + 1)
        .map((element) => element.className),
    );
    expect.soft(overflowing, name).toEqual([]);
  }
}

/** Adds to `faults` when a page throws, opens a dialog, breaks its policy or asks another host. */
function recordFaults(page, serverUrl, faults) {
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on("dialog", (dialog) => faults.push(`a script ran: ${dialog.message()}`));
  page.on("console", (line) => {
    if (line.text().includes("Content Security Policy")) faults.push(line.text());
  });
  page.on("request", (request) => {
    if (!request.url().includes(serverUrl)) faults.push(request.url());
  });
}

export const test = base.extend({
  /** Makes devices, each with a network of its own. The test fails if any of them has a fault. */
  device: async ({ browser }, use) => {
    const devices = [];
    const faults = [];
    await use(async (kind = PHONE) => {
      const context = await browser.newContext(kind);
      const page = await context.newPage();
      const network = process.env.SECURE_URL ? { url: process.env.SECURE_URL } : await startRelay();
      recordFaults(page, network.url, faults);

      const device = new Device(page, network);
      devices.push(device);
      return device;
    });

    for (const { page, network } of devices) {
      await page.context().close();
      network.close?.();
    }
    expect(faults).toEqual([]);
  },
  /** Makes devices as `device` does, and pairs them. */
  pairedDevice: async ({ device }, use) => {
    await use(async (kind) => {
      const unpaired = await device(kind);
      return unpaired.pair();
    });
  },
  // eslint-disable-next-line no-empty-pattern
  push: async ({}, use) => {
    const service = await startPushService();
    await use(service);
    service.close();
  },
});
