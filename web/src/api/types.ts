// Short names for the API's types, and the few that the OpenAPI document lacks.
//
// `schema.d.ts` is generated from docs/openapi.json by `npm run types`. Only this file imports it.

import type { components } from "./schema";

type Schemas = components["schemas"];

// Sessions and settings.
export type Allowance = Schemas["Allowance"];
export type Device = Schemas["Device"];
export type ErrorBody = Schemas["ErrorBody"];
export type Pairing = Schemas["Pairing"];
export type Secret = Schemas["Secret"];
export type ServerStatus = Schemas["ServerStatus"];
export type Session = Schemas["Session"];

// Agents and their tools.
export type Agent = Schemas["Agent"];
export type AgentTool = Schemas["AgentTool"];
export type BuildProgress = Schemas["Progress"];
export type Connection = Schemas["Connection"];
export type Harness = Schemas["OfferedHarness"];
export type Offer = Schemas["Offer"];
export type Template = Schemas["Template"];
export type ToolCall = Schemas["ToolCall"];
export type Verdict = Schemas["Verdict"];

// Chats.
export type AcceptedMessage = Schemas["Accepted"];
export type Approval = Schemas["Approval"];
export type ApprovalOption = Schemas["ApprovalOption"];
export type Chat = Schemas["Chat"];
export type ChatEvent = Schemas["Event"];
export type ChatFile = Schemas["File"];
export type InboxChanges = Schemas["Changes"];
export type NewChatRequest = Schemas["NewChat"];
export type Outcome = Schemas["Outcome"];
export type Schedule = Schemas["Schedule"];
export type Sender = Schemas["Sender"];
export type Webhook = Schemas["Webhook"];

/** The chat event of one type. */
export type EventOf<Type extends ChatEvent["type"]> = Extract<ChatEvent, { type: Type }>;

/** What a tool has changed in one file. */
export type ToolDiff = Schemas["ToolDiff"];

// Sandboxes.
export type EgressEntry = Schemas["EgressEntry"];
export type Folder = Schemas["Folder"];
export type FolderEntry = Schemas["FolderEntry"];
export type Policy = Schemas["Policy"];
export type Preview = Schemas["Preview"];
export type PreviewLink = Schemas["PreviewLink"];
export type Sandbox = Schemas["Sandbox"];
export type UsageSample = Schemas["Sample"];

// Repositories.
export type Checkout = Schemas["Checkout"];
export type CheckoutDiff = Schemas["Diff"];
export type FileDiff = Schemas["FileDiff"];
export type Forge = Schemas["Forge"];
export type NewCheckout = Schemas["NewCheckout"];
export type Repository = Schemas["Repository"];
export type RepositoryDetail = Schemas["RepositoryDetail"];

// Memory.
export type Commit = Schemas["Commit"];
export type FilePatch = Schemas["FilePatch"];
export type ForgetReport = Schemas["Forgotten"];
export type MemoryEntry = Schemas["MemoryEntry"];
export type MemoryStatus = Schemas["Memory"];
export type Note = Schemas["Note"];
export type SearchHit = Schemas["Hit"];
export type UnsavedWork = Schemas["Unsaved"];

// Browsers and the vault.
export type ImportedLogins = Schemas["ImportedLogins"];
export type Lease = Schemas["Lease"];
export type Profile = Schemas["Profile"];
export type ReleasedLease = Schemas["Released"];
export type SiteGrant = Schemas["SiteGrant"];
export type VaultItem = Schemas["VaultItem"];
export type VaultItemKind = Schemas["ItemKind"];
export type VaultRequest = Schemas["VaultRequest"];

// The document does not describe messages on WebSockets, so the rest are written by hand.

/** A text message on a terminal's socket. Output comes in binary messages. */
export interface TerminalStatus {
  process?: string;
  /** The position in the process's output of the next byte that will be sent. */
  offset?: number;
  /** Why the shell has ended, if it has. */
  ended?: string;
}

/** The state of a leased browser, as its live socket reports it. */
export interface Scene {
  lease: Lease;
  tabs: { number: number; url: string }[];
  /** The number of the tab that is shown. */
  tab: number;
  /** Whether this viewer controls the browser. */
  is_yours: boolean;
  has_crashed: boolean;
  /** What the agent has asked the user to do. */
  plea: string | null;
  dialog: { kind: string; message: string } | null;
}

export type KeyboardGesture = { do: "key"; key: string } | { do: "text"; text: string };

/** Input for a leased browser. Positions and distances are fractions of the page's size. */
export type Gesture =
  | KeyboardGesture
  | { do: "down" | "move" | "up"; x: number; y: number }
  | { do: "scroll"; x: number; y: number; right: number; down: number }
  | { do: "go"; url: string }
  | { do: "tab"; number: number }
  | { do: "dialog"; accept: boolean; text: string }
  | { do: "take_over"; width: number; height: number }
  | { do: "back" | "reload" | "hand_back" };
