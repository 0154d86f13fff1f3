// Messages on their way to the server.
//
// Each message is stored on the device before it is shown as sent. It carries an idempotency key,
// so it arrives exactly once however often it is tried, and from however many tabs.

import { signal } from "@preact/signals";
import {
  chatPath,
  describeError,
  isPermanent,
  REQUEST_TIMEOUT_MS,
  requestJson,
  signedOut,
} from "../api/http";
import { backOff } from "../api/retry";
import type { AcceptedMessage, ChatFile } from "../api/types";
import { session } from "./session";
import { updateList } from "./storage";

export interface OutgoingMessage {
  /** The idempotency key. */
  key: string;
  chat: string;
  text: string;
  files: File[];
  /** Why the server has permanently refused the message. */
  failure?: string;
}

interface DeliveredMessage extends OutgoingMessage {
  /** The message's number in its chat's log. */
  seq: number;
}

/** Added to an upload's timeout: the pace of the slowest network that is worth waiting for. */
const UPLOAD_MS_PER_BYTE = 0.05;
const EARLIER_DELIVERIES_KEPT = 20;

export const outbox = signal<OutgoingMessage[]>([]);
/** The latest messages that the server has accepted. They are shown until the log has them. */
export const delivered = signal<DeliveredMessage[]>([]);

/** The ids of the chats whose messages are being sent. */
const sendingChats = new Set<string>();

async function updateOutbox(
  edit: (messages: OutgoingMessage[]) => OutgoingMessage[],
): Promise<void> {
  outbox.value = await updateList("outbox", edit);
}

function setFailure(key: string, failure: string | undefined): Promise<void> {
  return updateOutbox((messages) =>
    messages.map((message) => (message.key === key ? { ...message, failure } : message)),
  );
}

/** Resolves once the message is stored on the device. Sending goes on in the background. */
export async function queueMessage(chat: string, text: string, files: File[]): Promise<void> {
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  await updateOutbox((messages) => [...messages, { key, chat, text, files }]);
  void flushOutbox();
}

export async function retryMessage(key: string): Promise<void> {
  await setFailure(key, undefined);
  await flushOutbox();
}

export function removeMessage(key: string): Promise<void> {
  return updateOutbox((messages) => messages.filter((message) => message.key !== key));
}

/** Sends all waiting messages. Each chat's keep their order, and no chat holds up another. */
export async function flushOutbox(): Promise<void> {
  // An edit that changes nothing loads what other tabs and earlier visits have stored.
  await updateOutbox((messages) => messages);
  for (const { chat } of outbox.value) {
    if (!sendingChats.has(chat)) void flushChat(chat);
  }
}

async function flushChat(chat: string): Promise<void> {
  sendingChats.add(chat);
  try {
    let failures = 0;
    while (!signedOut.value) {
      const next = outbox.value.find((message) => message.chat === chat && !message.failure);
      if (!next) return;

      const result = await tryToDeliver(next);
      if (result === "retry") {
        failures += 1;
        await backOff(failures);
      } else {
        failures = 0;
      }
    }
  } finally {
    sendingChats.delete(chat);
  }
}

async function tryToDeliver(message: OutgoingMessage): Promise<"delivered" | "refused" | "retry"> {
  try {
    const { seq } = await deliver(message);
    const earlier = delivered.value.slice(-EARLIER_DELIVERIES_KEPT);
    delivered.value = [...earlier, { ...message, seq: seq ?? 0 }];
    await removeMessage(message.key);
    return "delivered";
  } catch (error) {
    if (!isPermanent(error) || signedOut.value) return "retry";
    await setFailure(message.key, describeError(error));
    return "refused";
  }
}

async function deliver({ key, chat, text, files }: OutgoingMessage): Promise<AcceptedMessage> {
  // The server refuses the message if this browser has been paired again since it was queued.
  const headers = { "dormouse-queued-by": session.value?.device ?? "" };

  const uploaded: ChatFile[] = [];
  for (const file of files) uploaded.push(await upload(chat, file, headers));

  const options = { headers: { ...headers, "idempotency-key": key } };
  return requestJson("POST", `${chatPath(chat)}/messages`, { text, files: uploaded }, options);
}

function upload(chat: string, file: File, headers: HeadersInit): Promise<ChatFile> {
  const path = `${chatPath(chat)}/files?name=${encodeURIComponent(file.name)}`;
  const timeout = Math.round(REQUEST_TIMEOUT_MS + file.size * UPLOAD_MS_PER_BYTE);
  return requestJson("POST", path, file, { signal: AbortSignal.timeout(timeout), headers });
}
