// This device's service worker, push subscription and notifications.

import { signal } from "@preact/signals";
import { request } from "../api/http";
import { navigate } from "./route";
import { isInstalled, session } from "./session";

const PUSH_PATH = "/api/v1/session/push";
const TURNED_OFF_KEY = "push-off";

/** Whether this device gets push messages. It is undefined until that has been found out. */
export const pushIsOn = signal<boolean | undefined>(undefined);

export function startServiceWorker(): void {
  if (!("serviceWorker" in navigator)) return;
  void navigator.serviceWorker.register("/worker.js").catch(() => undefined);
  // The worker posts the route of a notification that was tapped.
  navigator.serviceWorker.onmessage = ({ data }: MessageEvent<string>) => navigate(data);
}

/** Returns why this device cannot have notifications, if it cannot. */
export function pushUnavailableReason(): string | undefined {
  if (!isSecureContext) return "Notifications need the server to be reached over HTTPS.";

  const isSupported = "PushManager" in window && "Notification" in window;
  if (!isSupported) {
    const needsInstalling = /iPhone|iPad/.test(navigator.userAgent) && !isInstalled();
    return needsInstalling
      ? "Add this app to your Home Screen first: tap Share, then Add to Home Screen."
      : "This browser has no push messages.";
  }

  if (Notification.permission === "denied") {
    return "Notifications are blocked in this browser’s settings.";
  }
  return undefined;
}

/** Whether this device can have notifications, and the user has not turned them off. */
export function mayUsePush(): boolean {
  return !pushUnavailableReason() && !localStorage.getItem(TURNED_OFF_KEY);
}

async function subscribeInBrowser(pushManager: PushManager): Promise<PushSubscription> {
  const options = { userVisibleOnly: true, applicationServerKey: session.value?.push_key };
  try {
    return await pushManager.subscribe(options);
  } catch {
    // A subscription that was made with another server's key blocks a new one.
    const old = await pushManager.getSubscription();
    await old?.unsubscribe();
    return pushManager.subscribe(options);
  }
}

async function subscribe(): Promise<void> {
  const { pushManager } = await navigator.serviceWorker.ready;
  const subscription = await subscribeInBrowser(pushManager).catch(() => {
    throw new Error("the browser could not reach its push service");
  });
  await request("PUT", PUSH_PATH, subscription.toJSON());
  pushIsOn.value = true;
}

/** Tells the server the current subscription, since browsers replace them without notice. */
export async function renewPush(): Promise<void> {
  if (mayUsePush() && Notification.permission === "granted") {
    await subscribe().catch(() => undefined);
  }
  pushIsOn.value ??= false;
}

/** Asks for permission and subscribes. Browsers allow that only in response to a tap. */
export async function turnPushOn(): Promise<void> {
  const permission = await Notification.requestPermission();
  if (permission !== "granted") throw new Error("notifications were not allowed");
  localStorage.removeItem(TURNED_OFF_KEY);
  await subscribe();
}

export async function turnPushOff(): Promise<void> {
  await request("DELETE", PUSH_PATH);
  localStorage.setItem(TURNED_OFF_KEY, "yes");
  pushIsOn.value = false;
}

export async function sendTestPush(): Promise<void> {
  await request("POST", PUSH_PATH);
}

/** Sets the app's badge, and closes the notifications of chats that were read on any device. */
export async function syncNotifications(unreadChatIds: string[]): Promise<void> {
  if ("setAppBadge" in navigator) {
    void navigator.setAppBadge(unreadChatIds.length).catch(() => undefined);
  }
  if (pushUnavailableReason()) return;

  const registration = await navigator.serviceWorker.ready;
  for (const notification of await registration.getNotifications()) {
    const isStale = notification.tag !== "test" && !unreadChatIds.includes(notification.tag);
    if (isStale) notification.close();
  }
}
