// Lists and saves secrets. Their values go to the server and never come back.

import { getJson, hasStatus, request } from "./http";
import type { Secret } from "./types";

export function listSecrets(): Promise<Secret[]> {
  return getJson<Secret[]>("/secrets");
}

export function hasSecret(secrets: Secret[], name: string | null | undefined): boolean {
  return secrets.some((secret) => secret.name === name);
}

/** Creates a secret. Fails if one has that name already. */
export async function createSecret(name: string, value: string, hosts?: string[]): Promise<void> {
  await request("POST", "/secrets", { name, value, hosts });
}

/** Replaces a secret, or creates it. Without `hosts`, the secret keeps those that it has. */
export async function saveSecret(name: string, value: string, hosts?: string[]): Promise<void> {
  try {
    await request("POST", `/secrets/${encodeURIComponent(name)}`, { value, hosts });
  } catch (error) {
    if (!hasStatus(error, 404)) throw error;
    await createSecret(name, value, hosts);
  }
}

/** Saves an API key. A new secret is bound to `host`, and an existing one keeps its hosts. */
export function saveApiKey(
  { name, value, host }: { name: string; value: string; host: string },
  existing: Secret[],
): Promise<void> {
  const hosts = hasSecret(existing, name) ? undefined : [host];
  return saveSecret(name, value, hosts);
}
