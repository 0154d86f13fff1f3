// Messages on their way. Each is stored on the device before it is shown as sent, and has a key by which the server
// knows a second copy, so it arrives exactly once however often it is tried, and from however many tabs.

import { signal } from "@preact/signals";
import { call, chatPath, explain, isFinal, signedOut } from "../api/http";
import { backOff } from "../api/stream";
import type { ChatFile } from "../api/types";
import { session } from "./session";
import { updateList } from "./storage";

export interface Outgoing {
  key: string;
  chat: string;
  text: string;
  files: File[];
  /** Why the server has refused it for good. */
  failure?: string;
}

/** On top of the usual patience: as long as the slowest network that is worth waiting for would take. */
const MS_PER_BYTE = 0.05;

export const outbox = signal<Outgoing[]>([]);
/** The latest that the server has taken, each with its number in its chat's log. */
export const delivered = signal<(Outgoing & { seq: number })[]>([]);

/** The chats whose messages are being sent. */
const sending = new Set<string>();

async function change(edit: (all: Outgoing[]) => Outgoing[]): Promise<void> {
  outbox.value = await updateList("outbox", edit);
}

export async function send(chat: string, text: string, files: File[]): Promise<void> {
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  await change((all) => [...all, { key, chat, text, files }]);
  void flush();
}

export function retry(key: string): Promise<void> {
  return change((all) =>
    all.map((message) => (message.key === key ? { ...message, failure: undefined } : message)),
  ).then(flush);
}

export function discard(key: string): Promise<void> {
  return change((all) => all.filter((message) => message.key !== key));
}

async function deliver({ key, chat, text, files }: Outgoing): Promise<{ seq: number }> {
  // The server refuses the message if this browser has been paired again since it was queued.
  const headers = { "dormouse-queued-by": session.value?.device ?? "" };
  const stored: ChatFile[] = [];
  for (const file of files) {
    const signal = AbortSignal.timeout(Math.round(30_000 + file.size * MS_PER_BYTE));
    stored.push(
      await call("POST", `${chatPath(chat)}/files?name=${encodeURIComponent(file.name)}`, file, {
        signal,
        headers,
      }),
    );
  }
  return call(
    "POST",
    `${chatPath(chat)}/messages`,
    { text, files: stored },
    { headers: { ...headers, "idempotency-key": key } },
  );
}

/** Sends all that is waiting. Each chat's messages keep their order, and one that is held up holds up no other chat. */
export async function flush(): Promise<void> {
  await change((all) => all);
  outbox.value.forEach(({ chat }) => sending.has(chat) || void drain(chat));
}

async function drain(chat: string): Promise<void> {
  const next = (): Outgoing | undefined =>
    outbox.value.find((message) => message.chat === chat && !message.failure);
  sending.add(chat);
  try {
    for (let [failures, message] = [0, next()]; message && !signedOut.value; message = next()) {
      failures = (await attempt(message)) ? 0 : failures + 1;
      if (failures > 0) await backOff(failures);
    }
  } finally {
    sending.delete(chat);
  }
}

/** Whether it is settled. */
async function attempt(message: Outgoing): Promise<boolean> {
  try {
    const { seq } = await deliver(message);
    delivered.value = [...delivered.value.slice(-20), { ...message, seq }];
    await discard(message.key);
  } catch (error) {
    if (!isFinal(error) || signedOut.value) return false;
    await change((all) =>
      all.map((other) =>
        other.key === message.key ? { ...other, failure: explain(error) } : other,
      ),
    );
  }
  return true;
}
