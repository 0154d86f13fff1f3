// What the server says of browsers and the vault.

export const LEASES = "/api/v1/browser/leases";
export const ITEMS = "/api/v1/vault/items";

export interface Lease {
  lease_id: string;
  profile: string;
  writable: boolean;
  agent: string | null;
  chat: string | null;
  taken_over: boolean;
}

export interface Profile {
  name: string;
  saved_at: string;
  sites: string[];
}

export interface Grant {
  agent: string;
  site: string;
  access: "read" | "act" | null;
}

export type Kind = "login" | "card" | "address" | "code";

export interface Item {
  id: string;
  kind: Kind;
  name: string;
  origins: string[];
  summary: string;
  fields: string[];
}

export interface Scene {
  lease: Lease;
  tabs: { number: number; url: string }[];
  tab: number;
  is_yours: boolean;
  has_crashed: boolean;
  plea: string | null;
  dialog: { kind: string; message: string } | null;
}

export type Gesture = { do: string } & Record<string, string | number | boolean>;
