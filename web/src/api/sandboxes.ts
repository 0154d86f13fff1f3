// Finds sandboxes by the services that they run.

import { request } from "./http";
import type { Sandbox } from "./types";

const PAGE_SIZE = 100;
const MAX_PAGES = 10;

export function hasService(sandbox: Sandbox, service: string): boolean {
  return sandbox.dormouse.services?.includes(service) ?? false;
}

/** Returns the sandboxes that run `service`. Only the newest thousand are looked at. */
export async function sandboxesWithService(service: string): Promise<Sandbox[]> {
  const sandboxes: Sandbox[] = [];
  let cursor = "";
  for (let page = 0; page < MAX_PAGES; page++) {
    const response = await request("GET", `/v2/sandboxes?limit=${PAGE_SIZE}${cursor}`);
    const listed = (await response.json()) as Sandbox[];
    sandboxes.push(...listed);

    const nextToken = response.headers.get("x-next-token");
    if (nextToken === null) break;
    cursor = `&nextToken=${encodeURIComponent(nextToken)}`;
  }
  return sandboxes.filter((sandbox) => hasService(sandbox, service));
}
