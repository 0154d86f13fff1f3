// Requests to the server, which carry the device's cookie, and the errors that they end in.

import { signal } from "@preact/signals";
import type { ErrorBody } from "./types";

/** Set when the server no longer knows this device. */
export const signedOut = signal(false);

export const SESSION_PATH = "/api/v1/session";
export const AGENTS_PATH = "/api/v1/agents";

export const REQUEST_TIMEOUT_MS = 30_000;

/** Options for a request that may have to boot a VM, build a disk or move a large file. */
export const NO_TIMEOUT: RequestInit = { signal: null };

/** Request Timeout and Too Many Requests. */
const RETRYABLE_STATUSES = [408, 429];

/** An error that the server itself sent. Any other failure is the network's, or a proxy's. */
export class ApiError extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

export function hasStatus(error: unknown, ...statuses: number[]): error is ApiError {
  return error instanceof ApiError && statuses.includes(error.status);
}

/** Whether the server has refused a request in a way that a retry cannot change. */
export function isPermanent(error: unknown): error is ApiError {
  return (
    error instanceof ApiError && error.status < 500 && !RETRYABLE_STATUSES.includes(error.status)
  );
}

/** Turns one of the server's lower-case messages into a sentence. */
export function asSentence(message: string): string {
  const text = message.replace(/\.$| \(os error \d+\)/g, "");
  // A host, a path or a repository at the start keeps its spelling.
  const capitalized = text.replace(/^[a-z](?![^ ]*[./])/, (first) => first.toUpperCase());
  return `${capitalized}.`;
}

/** Returns a sentence that tells the user what went wrong. */
export function describeError(error: unknown): string {
  const isNetworkFailure =
    !(error instanceof Error) || error instanceof TypeError || error instanceof DOMException;
  return asSentence(isNetworkFailure ? "the server cannot be reached" : error.message);
}

/**
 * Finds out whether a 401 from `path` means that this device is signed out. Only the session's
 * route can tell: others also answer 401 for a wrong pairing code or a sandbox's missing user.
 */
async function checkSignedOut(path: string): Promise<void> {
  if (path === SESSION_PATH) {
    signedOut.value = true;
    return;
  }
  if (signedOut.value) return;

  try {
    await request("GET", SESSION_PATH);
  } catch (error) {
    // If the network fails here, the caller sees that failure and tries again.
    if (!isPermanent(error)) throw error;
  }
}

/** Sends a request, and throws unless it succeeds. A body that is not a blob is sent as JSON. */
export async function request(
  method: string,
  path: string,
  body?: unknown,
  options: RequestInit = {},
): Promise<Response> {
  const response = await fetch(path, {
    method,
    body: body instanceof Blob || body === undefined ? body : JSON.stringify(body),
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
    ...options,
  });
  if (response.ok) return response;

  const { code, message } = (await response.json().catch(() => ({}))) as Partial<ErrorBody>;
  // Some proxies answer 404 for a server that is down, which must not count as a refusal.
  if (code !== response.status || !message) {
    throw new Error(`a proxy answered ${response.status} for the server`);
  }
  if (code === 401) await checkSignedOut(path);
  throw new ApiError(code, message);
}

export async function requestJson<T>(
  method: string,
  path: string,
  body?: unknown,
  options?: RequestInit,
): Promise<T> {
  const response = await request(method, path, body, options);
  return response.json() as Promise<T>;
}

export function getJson<T>(path: string, options?: RequestInit): Promise<T> {
  return requestJson<T>("GET", path, undefined, options);
}

export function chatPath(id: string): string {
  return `/api/v1/chats/${encodeURIComponent(id)}`;
}

export function sandboxPath(id: string): string {
  return `/api/v1/sandboxes/${encodeURIComponent(id)}`;
}
