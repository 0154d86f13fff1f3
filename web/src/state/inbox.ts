// The list of chats, kept current by the server and cached on the device.

import { signal } from "@preact/signals";
import { followEvents } from "../api/stream";
import type { Chat, InboxChanges } from "../api/types";
import { deleteCache, eventLogKey, readCache, writeCache } from "./storage";

const CACHE_KEY = "chats";
const SAVE_DELAY_MS = 300;

/** All chats, the latest first. */
export const chats = signal<Chat[] | undefined>(undefined);
/** Whether `chats` has come from the server. Until then it is the device's cached copy. */
export const chatsAreFresh = signal(false);
/** Whether the server can be reached. */
export const online = signal(true);

let saveTimer: number | undefined;

function saveSoon(): void {
  saveTimer ??= setTimeout(() => {
    saveTimer = undefined;
    void writeCache(CACHE_KEY, chats.value);
  }, SAVE_DELAY_MS);
}

export function applyInboxChanges(changes: InboxChanges): void {
  const changedIds = new Set(changes.chats.map(({ id }) => id));
  const isDeleted = ({ id }: Chat): boolean =>
    changes.deleted.includes(id) || (changes.whole && !changedIds.has(id));

  const before = chats.value ?? [];
  const unchanged = before.filter((chat) => !changedIds.has(chat.id) && !isDeleted(chat));
  chats.value = [...unchanged, ...changes.chats].sort((a, b) =>
    b.updated_at.localeCompare(a.updated_at),
  );

  for (const chat of before.filter(isDeleted)) void deleteCache(eventLogKey(chat.id));
  saveSoon();
}

export async function followChats(stop: AbortSignal): Promise<void> {
  chats.value ??= await readCache<Chat[]>(CACHE_KEY);
  const onEvents = (batch: InboxChanges[]): void => {
    for (const changes of batch) {
      const hasChanges = changes.whole || changes.chats.length > 0 || changes.deleted.length > 0;
      if (hasChanges) applyInboxChanges(changes);
    }
    if (batch.length > 0) chatsAreFresh.value = true;
  };
  const onConnectionChange = (isConnected: boolean): void => {
    online.value = isConnected;
  };
  await followEvents({ url: () => "/api/v1/inbox", onEvents, onConnectionChange }, stop);
}

export function titleOf(chat: Chat): string {
  return chat.title ?? "New chat";
}

/** Whether a chat is unread by this user. An end user's chat is that end user's to read. */
export function isUnread(chat: Chat): boolean {
  return chat.unread && !chat.end_user;
}

export interface NestedChat {
  chat: Chat;
  depth: number;
}

/** Returns a chat followed by its task agents and theirs, each after the one that started it. */
export function chatTree(chat: Chat, depth = 0): NestedChat[] {
  const tasks = (chats.value ?? []).filter(({ parent }) => parent === chat.id);
  tasks.sort((a, b) => titleOf(a).localeCompare(titleOf(b)));
  return [{ chat, depth }, ...tasks.flatMap((task) => chatTree(task, depth + 1))];
}

/** Returns a chat's task agents at every depth. */
export function tasksOf(chat: Chat): Chat[] {
  const [, ...tasks] = chatTree(chat);
  return tasks.map((task) => task.chat);
}
