// What the app keeps on the device, so that it opens at once and with no network.

import * as store from "idb-keyval";

/** Set once this page's session is over. From then on it stores nothing, not even from a timer that was running. */
let wiped = false;

const otherTabs = new BroadcastChannel("wiped");
otherTabs.onmessage = () => {
  wiped = true;
  location.reload();
};

/** A cache: a browser that refuses to store it only makes the app slower. */
export function recall<T>(key: string): Promise<T | undefined> {
  return store.get<T>(key).catch(() => undefined);
}

export async function remember(key: string, value: unknown): Promise<void> {
  if (wiped) return;
  await (value === undefined ? store.del(key) : store.set(key, value)).catch(() => undefined);
}

/** Changes a stored list in one step, and returns it. Unlike `remember`, it fails if the list cannot be stored. */
export async function updateList<T>(key: string, edit: (all: T[]) => T[]): Promise<T[]> {
  let changed: T[] = [];
  if (!wiped) await store.update<T[]>(key, (all) => (changed = edit(all ?? [])));
  return changed;
}

async function clearCaches(): Promise<void> {
  if (!("caches" in window)) return;
  const names = await caches.keys();
  await Promise.all(names.map((name) => caches.delete(name)));
}

async function clearNotifications(): Promise<void> {
  if ("clearAppBadge" in navigator) void navigator.clearAppBadge().catch(() => undefined);
  if (!("serviceWorker" in navigator)) return;
  const worker = await navigator.serviceWorker.getRegistration();
  if (!worker) return;
  for (const notification of await worker.getNotifications()) notification.close();
  const subscription = await worker.pushManager.getSubscription();
  // Unsubscribing asks the browser's push service, which may be out of reach.
  void subscription?.unsubscribe().catch(() => undefined);
}

/** Removes all that the app has stored, and makes its other tabs start again. */
export async function wipe(): Promise<void> {
  wiped = true;
  const hadSession = recall("session");
  localStorage.clear();
  sessionStorage.clear();
  await store.clear().catch(() => undefined);
  // On a first visit the service worker is still filling its cache, and no other tab has anything to forget.
  if (!(await hadSession)) return;
  otherTabs.postMessage(null);
  await Promise.allSettled([clearCaches(), clearNotifications()]);
}
