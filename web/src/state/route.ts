// Where in the app the user is. The route is in the URL's fragment, which the server never sees.

import { signal } from "@preact/signals";

function readRoute(): string[] {
  return location.hash.split("/").slice(1).filter(Boolean);
}

/** The route's segments, still percent-encoded: `#/chat/abc` is `["chat", "abc"]`. */
export const route = signal(readRoute());

addEventListener("hashchange", () => {
  route.value = readRoute();
});

export function navigate(fragment: string): void {
  location.hash = fragment;
}

/** Navigates without adding an entry to the browser's history. */
export function redirect(fragment: string): void {
  history.replaceState(null, "", fragment);
  route.value = readRoute();
}
