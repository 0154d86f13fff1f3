// Who is signed in, and whether the server knows that they are looking.

import { signal } from "@preact/signals";
import { call, get, request, SESSION_PATH, signedOut } from "../api/http";
import type { Session } from "../api/types";
import { recall, remember, wipe } from "./storage";

const PRESENCE_EVERY_MS = 10_000;

export const session = signal<Session | undefined>(undefined);
export const visible = signal(!document.hidden);

document.addEventListener("visibilitychange", () => (visible.value = !document.hidden));

signedOut.subscribe((is) => {
  if (!is) return;
  document.title = "dormouse";
  void wipe();
});

export async function recallSession(): Promise<void> {
  session.value ??= await recall<Session>("session");
}

export async function loadSession(): Promise<void> {
  const current = await get<Session>(SESSION_PATH);
  // What is stored belongs to an earlier pairing of this browser.
  if (session.value && session.value.device !== current.device) {
    await wipe();
    return location.reload();
  }
  session.value = current;
  await remember("session", current);
}

function deviceName(): string {
  const first = (names: Record<string, RegExp>): string | undefined =>
    Object.entries(names).find(([, mark]) => mark.test(navigator.userAgent))?.[0];
  const system = first({
    iPhone: /iPhone/,
    iPad: /iPad/,
    Android: /Android/,
    Mac: /Mac/,
    Windows: /Windows/,
    Linux: /Linux/,
  });
  const browser = first({
    Edge: /Edg/,
    Firefox: /Firefox|FxiOS/,
    Chrome: /Chrome|CriOS/,
    Safari: /Safari/,
  });
  return `${isInstalled() ? "App" : (browser ?? "Browser")} on ${system ?? "a device"}`;
}

export function isInstalled(): boolean {
  return matchMedia("(display-mode: standalone)").matches;
}

/** Starts the app again as the new device. Nothing from an earlier pairing is kept, not even an unsent message. */
export async function pair(token: string): Promise<void> {
  await call("POST", "/api/v1/devices", { token, name: deviceName() });
  await wipe();
  history.replaceState(null, "", "/");
  location.reload();
}

export async function signOut(device: string): Promise<void> {
  await request("DELETE", `/api/v1/devices/${device}`);
  if (device === session.value?.device) signedOut.value = true;
}

/** The server holds push messages back for as long as it keeps hearing that the app is visible. */
export function reportPresence(stop: AbortSignal): void {
  const report = (is: boolean): void =>
    void request(
      "POST",
      "/api/v1/session/presence",
      { visible: is, clock: Date.now() },
      { keepalive: true },
    ).catch(() => undefined);
  const timer = setInterval(() => visible.value && report(true), PRESENCE_EVERY_MS);
  const unsubscribe = visible.subscribe(report);
  addEventListener("pagehide", () => report(false), { signal: stop });
  stop.addEventListener("abort", () => {
    clearInterval(timer);
    unsubscribe();
  });
}
