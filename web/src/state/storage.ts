// What the app keeps on the device, so that it opens at once and with no network.

import * as store from "idb-keyval";

/** A cache: a browser that refuses to store it only makes the app slower. */
export function recall<T>(key: string): Promise<T | undefined> {
  return store.get<T>(key).catch(() => undefined);
}

export function remember(key: string, value: unknown): Promise<void> {
  return (value === undefined ? store.del(key) : store.set(key, value)).catch(() => undefined);
}

export async function forgetAll(): Promise<void> {
  localStorage.clear();
  await store.clear().catch(() => undefined);
}
