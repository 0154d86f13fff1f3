// Who is signed in, pairing and signing out, and telling the server when the user is looking.

import { signal } from "@preact/signals";
import { getJson, request, requestJson, SESSION_PATH, signedOut } from "../api/http";
import type { Session } from "../api/types";
import { readCache, wipeStorage, writeCache } from "./storage";

const PRESENCE_INTERVAL_MS = 10_000;

// In both tables the first match wins, since user agents also name their rivals.
const SYSTEMS = {
  iPhone: /iPhone/,
  iPad: /iPad/,
  Android: /Android/,
  Mac: /Mac/,
  Windows: /Windows/,
  Linux: /Linux/,
};
const BROWSERS = {
  Edge: /Edg/,
  Firefox: /Firefox|FxiOS/,
  Chrome: /Chrome|CriOS/,
  Safari: /Safari/,
};

export const session = signal<Session | undefined>(undefined);
/** Whether the app is on the screen. */
export const visible = signal(!document.hidden);

document.addEventListener("visibilitychange", () => {
  visible.value = !document.hidden;
});

signedOut.subscribe((isSignedOut) => {
  if (!isSignedOut) return;
  document.title = "dormouse";
  void wipeStorage();
});

export async function loadCachedSession(): Promise<void> {
  session.value ??= await readCache<Session>("session");
}

export async function loadSession(): Promise<void> {
  const current = await getJson<Session>(SESSION_PATH);
  const cacheIsFromEarlierPairing = session.value && session.value.device !== current.device;
  if (cacheIsFromEarlierPairing) {
    await wipeStorage();
    location.reload();
    return;
  }
  session.value = current;
  await writeCache("session", current);
}

function matchUserAgent(patterns: Record<string, RegExp>): string | undefined {
  for (const [name, pattern] of Object.entries(patterns)) {
    if (pattern.test(navigator.userAgent)) return name;
  }
  return undefined;
}

function deviceName(): string {
  const system = matchUserAgent(SYSTEMS) ?? "a device";
  const browser = matchUserAgent(BROWSERS) ?? "Browser";
  return `${isInstalled() ? "App" : browser} on ${system}`;
}

/** Whether the app runs from the home screen rather than in a browser's tab. */
export function isInstalled(): boolean {
  return matchMedia("(display-mode: standalone)").matches;
}

/** Restarts the app as a new device. Nothing of an earlier pairing stays, even unsent messages. */
export async function pairDevice(token: string): Promise<void> {
  await requestJson("POST", "/api/v1/devices", { token, name: deviceName() });
  await wipeStorage();
  history.replaceState(null, "", "/");
  location.reload();
}

export async function signOut(device: string): Promise<void> {
  await request("DELETE", `/api/v1/devices/${device}`);
  if (device === session.value?.device) signedOut.value = true;
}

function sendPresence(isVisible: boolean): void {
  const presence = { visible: isVisible, clock: Date.now() };
  const sent = request("POST", "/api/v1/session/presence", presence, { keepalive: true });
  sent.catch(() => undefined);
}

/** Keeps telling the server that the app is visible, which makes it hold back push messages. */
export function reportPresence(stop: AbortSignal): void {
  const timer = setInterval(() => {
    if (visible.value) sendPresence(true);
  }, PRESENCE_INTERVAL_MS);
  const unsubscribe = visible.subscribe(sendPresence);
  addEventListener("pagehide", () => sendPresence(false), { signal: stop });

  stop.addEventListener("abort", () => {
    clearInterval(timer);
    unsubscribe();
  });
}
