// Requests to the server, with the device's cookie.

import { signal } from "@preact/signals";

/** Set when the server no longer knows this device. */
export const signedOut = signal(false);

const PATIENCE_MS = 30_000;
export const SESSION_PATH = "/api/v1/session";

/** The server's answer, when that is an error. Any other failure is the network's, or a proxy's. */
export class Refused extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

/** Whether trying again could not help. */
export function isFinal(error: unknown): error is Refused {
  return error instanceof Refused && error.status < 500 && ![408, 429].includes(error.status);
}

export function explain(error: unknown): string {
  const isNetwork =
    !(error instanceof Error) || error instanceof TypeError || error instanceof DOMException;
  const text = isNetwork
    ? "the server cannot be reached"
    : error.message.replace(/\.$| \(os error \d+\)/g, "");
  // A host, a path or a repository at the start keeps its spelling.
  return `${text.replace(/^[a-z](?![^ ]*[./])/, (first) => first.toUpperCase())}.`;
}

/** Other routes also answer 401 for a wrong pairing code or a sandbox's missing user, so only the session's counts. */
async function noteUnauthorized(path: string): Promise<void> {
  if (path === SESSION_PATH) {
    signedOut.value = true;
  } else if (!signedOut.value) {
    // If the network fails here, the caller sees that failure and tries again.
    await request("GET", SESSION_PATH).catch((error: unknown) => {
      if (!isFinal(error)) throw error;
    });
  }
}

export async function request(
  method: string,
  path: string,
  body?: unknown,
  options: RequestInit = {},
): Promise<Response> {
  const response = await fetch(path, {
    method,
    body: body instanceof Blob || body === undefined ? body : JSON.stringify(body),
    signal: AbortSignal.timeout(PATIENCE_MS),
    ...options,
  });
  if (response.ok) return response;
  const { code, message } = (await response.json().catch(() => ({}))) as {
    code?: number;
    message?: string;
  };
  // Some proxies answer 404 for a server that is away.
  if (code !== response.status || !message)
    throw new Error(`a proxy answered ${response.status} for the server`);
  if (code === 401) await noteUnauthorized(path);
  throw new Refused(code, message);
}

export async function call<T>(
  method: string,
  path: string,
  body?: unknown,
  options?: RequestInit,
): Promise<T> {
  return (await request(method, path, body, options)).json() as Promise<T>;
}

export function get<T>(path: string): Promise<T> {
  return call<T>("GET", path);
}

/** For what may have to boot a VM, build a disk or move a large file. */
export const UNHURRIED: RequestInit = { signal: null };

export function chatPath(id: string): string {
  return `/api/v1/chats/${encodeURIComponent(id)}`;
}

export function boxPath(id: string): string {
  return `/api/v1/sandboxes/${encodeURIComponent(id)}`;
}
