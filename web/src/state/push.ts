// This device's push subscription.

import { signal } from "@preact/signals";
import { request } from "../api/http";
import { go } from "./route";
import { isInstalled, session } from "./session";

const PATH = "/api/v1/session/push";
const TURNED_OFF = "push-off";

export const pushIsOn = signal<boolean | undefined>(undefined);

export function startWorker(): void {
  if (!("serviceWorker" in navigator)) return;
  void navigator.serviceWorker.register("/worker.js").catch(() => undefined);
  navigator.serviceWorker.onmessage = ({ data }: MessageEvent<string>) => go(data);
}

/** Why this device cannot have notifications, if it cannot. */
export function obstacle(): string | undefined {
  if (!isSecureContext) return "Notifications need the server to be reached over HTTPS.";
  if (!("PushManager" in window && "Notification" in window)) {
    const isApple = /iPhone|iPad/.test(navigator.userAgent) && !isInstalled();
    return isApple
      ? "Add this app to your Home Screen first: tap Share, then Add to Home Screen."
      : "This browser has no push messages.";
  }
  return Notification.permission === "denied"
    ? "Notifications are blocked in this browser’s settings."
    : undefined;
}

async function subscribe(): Promise<void> {
  const { pushManager } = await navigator.serviceWorker.ready;
  const options = { userVisibleOnly: true, applicationServerKey: session.value?.push_key };
  const renew = async (): Promise<PushSubscription> => {
    // One that was made for another server's key stands in the way.
    await (await pushManager.getSubscription())?.unsubscribe();
    return pushManager.subscribe(options);
  };
  const subscription = await pushManager
    .subscribe(options)
    .catch(renew)
    .catch(() => {
      throw new Error("the browser could not reach its push service");
    });
  await request("PUT", PATH, subscription.toJSON());
  pushIsOn.value = true;
}

/** Browsers replace subscriptions without telling, so each start tells the server the current one. */
export async function renewPush(): Promise<void> {
  const wanted =
    !obstacle() && Notification.permission === "granted" && !localStorage.getItem(TURNED_OFF);
  if (wanted) await subscribe().catch(() => undefined);
  pushIsOn.value ??= false;
}

/** It must be called from a tap. */
export async function turnPushOn(): Promise<void> {
  if ((await Notification.requestPermission()) !== "granted")
    throw new Error("notifications were not allowed");
  localStorage.removeItem(TURNED_OFF);
  await subscribe();
}

export async function turnPushOff(): Promise<void> {
  await request("DELETE", PATH);
  localStorage.setItem(TURNED_OFF, "yes");
  pushIsOn.value = false;
}

export async function testPush(): Promise<void> {
  await request("POST", PATH);
}

/** Takes away the notifications of chats that have been read, here or on another device. */
export async function keepNotificationsOf(unread: string[]): Promise<void> {
  if ("setAppBadge" in navigator) void navigator.setAppBadge(unread.length).catch(() => undefined);
  if (obstacle()) return;
  const shown = await (await navigator.serviceWorker.ready).getNotifications();
  shown
    .filter(({ tag }) => tag !== "test" && !unread.includes(tag))
    .forEach((notification) => notification.close());
}
