// Where in the app the user is. It is in the URL's fragment, which never reaches the server.

import { signal } from "@preact/signals";

function read(): string[] {
  return location.hash.split("/").slice(1).filter(Boolean);
}

export const route = signal(read());

addEventListener("hashchange", () => (route.value = read()));

export function go(place: string): void {
  location.hash = place;
}

/** Leaves no step to go back to. */
export function redirect(place: string): void {
  history.replaceState(null, "", place);
  route.value = read();
}
