// What the app keeps on the device, so that it opens at once and with no network.

import * as store from "idb-keyval";

/** Set once the session is over. From then on nothing is stored, even by a pending timer. */
let wiped = false;

const otherTabs = new BroadcastChannel("wiped");
otherTabs.onmessage = () => {
  wiped = true;
  location.reload();
};

/** Returns the key under which the end of a chat's log is cached. */
export function eventLogKey(chatId: string): string {
  return `log/${chatId}`;
}

// The cache's functions never fail: a browser that refuses to store only makes the app slower.

export function readCache<T>(key: string): Promise<T | undefined> {
  return store.get<T>(key).catch(() => undefined);
}

export async function writeCache(key: string, value: unknown): Promise<void> {
  if (wiped) return;
  await store.set(key, value).catch(() => undefined);
}

export async function deleteCache(key: string): Promise<void> {
  if (wiped) return;
  await store.del(key).catch(() => undefined);
}

/** Edits a stored list in one transaction and returns it. Fails if the list cannot be stored. */
export async function updateList<T>(key: string, edit: (list: T[]) => T[]): Promise<T[]> {
  if (wiped) return [];
  let edited: T[] = [];
  await store.update<T[]>(key, (list) => {
    edited = edit(list ?? []);
    return edited;
  });
  return edited;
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

/** Removes all that the app has stored, and makes its other tabs reload. */
export async function wipeStorage(): Promise<void> {
  wiped = true;
  const hadSession = readCache("session");
  localStorage.clear();
  sessionStorage.clear();
  await store.clear().catch(() => undefined);

  // On a first visit the service worker is still filling its cache, and no other tab has
  // anything to forget.
  if (!(await hadSession)) return;
  otherTabs.postMessage(null);
  await Promise.allSettled([clearCaches(), clearNotifications()]);
}
