import { request } from "./http";
import type { Sandbox } from "./types";

const MAX_PAGES = 10;

/** Those that have this service, among the newest thousand. */
export async function serving(service: string): Promise<Sandbox[]> {
  const all: Sandbox[] = [];
  for (let page = 0, next: string | null = ""; next !== null && page < MAX_PAGES; page++) {
    const response = await request(
      "GET",
      `/v2/sandboxes?limit=100${next && `&nextToken=${encodeURIComponent(next)}`}`,
    );
    all.push(...((await response.json()) as Sandbox[]));
    next = response.headers.get("x-next-token");
  }
  return all.filter(({ dormouse }) => dormouse.services.includes(service));
}
